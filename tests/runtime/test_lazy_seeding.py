"""Whatever first touches a global generator must find it as if it had been seeded at once."""

from support import Numbers, epochs, run_script

import genloader as gl

EVERY_WAY_IN = """
    import copy, random, numpy as np
    from scipy import stats
    from genloader.backends.lazy_seeding import LazySeeder
    from genloader.pipeline.seeding import GlobalSeeder

    def shuffled(module, values):
        module.shuffle(values)
        return values

    tries = [(), (3,), (0.5,), (4, 0.5), (3, 4), (3, 4, 5), (range(9), 3)]
    tries += [([0.5, 0.5],), (3, [0.5, 0.5]), ([0, 0], np.eye(2))]
    uses = {
        "shuffle": lambda: (shuffled(np.random, np.arange(9)), shuffled(random, list(range(9)))),
        "shuffle list": lambda: shuffled(np.random, list(range(9))),
        "seed": lambda: (np.random.seed(3), random.seed(3)),
        "set state": lambda: (np.random.set_state(stored[0]), random.setstate(stored[1])),
        "copy": lambda: (copy.deepcopy(np.random.rand.__self__).rand(), copy.copy(random.random.__self__).random()),
        "from C": lambda: stats.nchypergeom_fisher.rvs(14000, 8000, 6000, 0.5, size=4),
        "ctypes": lambda: (raw := np.random.get_bit_generator().ctypes).next_double(raw.state),
        "wrap": lambda: np.random.Generator(np.random.get_bit_generator()).random(),
    }
    np.random.normal(), random.gauss(0, 1)  # each keeps a second value, which is part of its state
    stored = np.random.get_state(), random.getstate()
    for module, names in (np.random, np.random.mtrand.__all__), (random, random.__all__):
        for name in [name for name in names if name.islower() and name != "seed" and "bit_generator" not in name]:
            for arguments in tries:
                try:
                    getattr(module, name)(*arguments)
                except Exception:
                    continue
                uses[module.__name__, name] = lambda m=module, n=name, a=arguments: getattr(m, n)(*a)
                break

    def outcome(seed, use):
        np.random.normal(), random.gauss(0, 1)
        results = []
        for word in 5, 6, 7:
            seed(word)
            if word > 5:
                results += [use(), np.random.normal(size=3), random.gauss(0, 1), random.random()]
        return repr(results)

    for name, use in uses.items():
        expected = outcome(GlobalSeeder().seed, use)
        seeder = LazySeeder()
        seeder.seed(4)
        assert seeder._numpy.pending == seeder._python.pending == 4, "seeding is no longer put off"
        seeder._numpy.pending = seeder._python.pending = None
        assert outcome(seeder.seed, use) == expected, name
    print(len(uses))
"""


def test_every_function_of_both_modules(tmp_path):
    assert int(run_script(tmp_path, EVERY_WAY_IN)[0]) > 70


def test_a_rare_draw_through_a_reference_taken_earlier():
    from random import getstate, random

    from numpy.random import get_state

    def rarely(n):
        return {
            300: lambda: getstate()[1][5],
            600: lambda: int(get_state()[1][0]),
            900: lambda: int(random() * 1e9),
        }.get(n, int)()

    source = Numbers(1000).pipe(gl.Map(rarely))
    assert epochs(source, workers=2) == epochs(source, workers=0)
