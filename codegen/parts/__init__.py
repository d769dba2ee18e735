"""An op of many stages on a CPU: each is compiled and cached by itself, on all cores, and then they are linked."""
