from benchmarks import grid
from benchmarks.support import titled


@titled("Wide")
class Wide(grid.Grid):
    params = (["none", "benchmarks.cheapest_first:CheapestFirst"], ["chat"], [2**22], [7])
    dim = 32
