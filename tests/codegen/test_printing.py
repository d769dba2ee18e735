"""Loops as text."""

import re

import tilewright as tw


def test_no_loop_has_the_name_of_one_around_it():
    @tw.op
    def blur(x):
        a = tw.compute((18, 8), lambda i, j: tw.exp(x[i, j]), name="a")
        return tw.compute((16, 8), lambda i, j: a[i, j] + a[i + 1, j] + a[i + 2, j])

    schedule = tw.Schedule(blur).unroll("j")
    schedule.stage("a").compute_at("out.i").vectorize("j")
    loops = tw.compile(blur, tw.spec((18, 8)), schedule=schedule).source("loops")
    around = {}
    for indent, name in re.findall(r"(?m)^( *)for (\w+) in", loops):
        around = {depth: outer for depth, outer in around.items() if depth < len(indent)}
        assert name not in around.values()
        around[len(indent)] = name
    assert "i_2" in loops and "i + i," not in loops
