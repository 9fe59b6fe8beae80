"""The counters that the reference experiment archived. They are the same for every seed."""

# (policy, trace, budget): (hits, projected rows, evictions, copy bytes)
GRID = {
    ("none", "hot-prefix", 8192): (0, 864, 0, 0),
    ("all", "hot-prefix", 8192): (11, 336, 0, 52800),
    ("longest", "hot-prefix", 8192): (11, 336, 0, 50688),
    ("none", "alternating-branches", 8192): (0, 864, 0, 0),
    ("all", "alternating-branches", 8192): (0, 864, 22, 76032),
    ("longest", "alternating-branches", 8192): (0, 864, 11, 50688),
    ("none", "three-scopes", 8192): (0, 864, 0, 0),
    ("all", "three-scopes", 8192): (0, 864, 22, 76032),
    ("longest", "three-scopes", 8192): (0, 864, 11, 50688),
    ("none", "hot-prefix", 12288): (0, 864, 0, 0),
    ("all", "hot-prefix", 12288): (11, 336, 0, 52800),
    ("longest", "hot-prefix", 12288): (11, 336, 0, 50688),
    ("none", "alternating-branches", 12288): (0, 864, 0, 0),
    ("all", "alternating-branches", 12288): (10, 384, 1, 54912),
    ("longest", "alternating-branches", 12288): (10, 384, 0, 50688),
    ("none", "three-scopes", 12288): (0, 864, 0, 0),
    ("all", "three-scopes", 12288): (0, 864, 21, 76032),
    ("longest", "three-scopes", 12288): (0, 864, 10, 50688),
    ("none", "hot-prefix", 16384): (0, 864, 0, 0),
    ("all", "hot-prefix", 16384): (11, 336, 0, 52800),
    ("longest", "hot-prefix", 16384): (11, 336, 0, 50688),
    ("none", "alternating-branches", 16384): (0, 864, 0, 0),
    ("all", "alternating-branches", 16384): (10, 384, 0, 54912),
    ("longest", "alternating-branches", 16384): (10, 384, 0, 50688),
    ("none", "three-scopes", 16384): (0, 864, 0, 0),
    ("all", "three-scopes", 16384): (0, 864, 20, 76032),
    ("longest", "three-scopes", 16384): (9, 432, 0, 50688),
}
SEEDS = (7, 11, 23)

# (trace, budget): (hits, projected rows)
PAGED_LRU = {
    ("hot-prefix", 8192): (11, 336),
    ("hot-prefix", 12288): (11, 336),
    ("hot-prefix", 16384): (11, 336),
    ("alternating-branches", 8192): (10, 624),
    ("alternating-branches", 12288): (10, 384),
    ("alternating-branches", 16384): (10, 384),
    ("three-scopes", 8192): (0, 864),
    ("three-scopes", 12288): (9, 648),
    ("three-scopes", 16384): (9, 432),
}
