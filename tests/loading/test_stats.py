from support import Numbers

import genloader as gl


def test_stats_name_the_slow_stage():
    import time

    def slow(n):
        time.sleep(0.005)
        return n

    with gl.Batches(Numbers(50).pipe(gl.Map(abs), gl.Map(slow)), 8, workers=1) as batches:
        list(batches)
        stats = batches.stats()
    assert (stats.samples, stats.batches, stats.skipped) == (50, 7, 0)
    assert "is the bottleneck.\nWorkers' time: 2. Map(slow)" in str(stats)
