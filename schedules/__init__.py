"""How it is computed: directives, the file format, the default scheduler and the shipped per-target files."""
