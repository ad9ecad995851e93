"""Runs a small network that has no caches on the CPU kernels."""

from mlxrunner.cache.layout import Layout
from mlxrunner.cache.ledger import Ledger
from mlxrunner.cache.sequence import SequenceCache
from mlxrunner.models.step import TokenFunction, Tokens


def compiled(machine, network, widths, rows):
    """A function from the inputs of at most `rows` tokens to copies of their results."""
    (run,) = machine.compile(network, (), [TokenFunction(network, widths, rows)])
    cache = SequenceCache(Layout((), paged=True), Ledger(0), rows)
    cache.prepare(rows)
    return lambda *inputs: [result.copy() for result in run([Tokens(cache, 0, inputs, range(len(inputs[0])))])]
