"""The graph rewrites that a schedule records, as directives and as the graph holds them."""

from __future__ import annotations

from tilewright.dsl.stages import Rewrites
from tilewright.schedules import directives as d

# These say what a stage is or where it runs. The others shape its loops.
SETTLING = (
    d.ComputeAt
    | d.StoreAt
    | d.Inline
    | d.Innermost
    | d.SplitReduction
    | d.Winograd
    | d.FuseReductions
    | d.HoistReductions
    | d.DotProduct
    | d.NarrowWeights
    | d.SkipMasked
    | d.FuseChain
    | d.InlineLookups
)


def rewrites_of(directives: d.StageDirectives) -> Rewrites:
    """A stage that a schedule speaks of stays as it is declared, unless the schedule says otherwise."""
    every = [(name, each) for name, listed in directives.items() for each in listed]
    hosts = {each.place.rpartition(".")[0] for _, each in every if isinstance(each, d.ComputeAt)}
    layouts = {name: each for name, each in reversed(every) if isinstance(each, d.Innermost)}
    return Rewrites(
        frozenset(name for name in [*directives, *hosts] if directives.get(name) != (d.Inline(),)),
        {name: each.dimension for name, each in layouts.items()},
        frozenset(name for name, each in every if each == d.FuseReductions()),
        frozenset(name for name, each in every if each == d.HoistReductions()),
        {name: each.where for name, each in layouts.items()},
        narrow_weights=frozenset(name for name, each in every if each == d.NarrowWeights()),
        dot_products={name: each.axis for name, each in every if isinstance(each, d.DotProduct)},
        skipping_masked=frozenset(name for name, each in every if each == d.SkipMasked()),
        chains=frozenset(name for name, each in every if each == d.FuseChain()),
        looked_up=frozenset(name for name, each in every if each == d.InlineLookups()),
        placed=frozenset(name for name, each in every if isinstance(each, d.ComputeAt)),
        mentioned=frozenset(each.tensor for _, each in every if isinstance(each, d.Pack | d.Prefetch | d.Share)),
    )


def with_rewrites(directives: d.StageDirectives, chosen: Rewrites) -> d.StageDirectives:
    """`directives` saying, for each of their stages, which rewrites made it what they are written for."""
    recorded = {}
    for name, listed in directives.items():
        rewrites: list[d.Directive] = []
        if name in chosen.innermost:
            rewrites.append(d.Innermost(chosen.innermost[name]))
        if name in chosen.fused_reductions:
            rewrites.append(d.FuseReductions())
        if name in chosen.hoisted_reductions:
            rewrites.append(d.HoistReductions())
        if name in chosen.narrow_weights:
            rewrites.append(d.NarrowWeights())
        if name in chosen.skipping_masked:
            rewrites.append(d.SkipMasked())
        if name in chosen.chains:
            rewrites.append(d.FuseChain())
        if name in chosen.looked_up:
            rewrites.append(d.InlineLookups())
        if name in chosen.dot_products:
            rewrites.append(d.DotProduct(chosen.dot_products[name]))
        recorded[name] = listed if d.Inline() in listed else (*listed, *rewrites)
    return recorded
