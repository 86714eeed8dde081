"""The benchmarks' arithmetic on times, with a scripted clock."""

import pytest

from fusedops.bench import timing


@pytest.mark.parametrize("rounds", [1, 2, 3, 9])
def test_one_slow_run_of_a_probe_does_not_lower_the_limit(rounds):
    def probe(work):
        return timing.Probe(iter([5.0] + [1.0] * 20).__next__, work)

    class Scripted(timing.Machine):
        def _make_probes(self):
            return probe(30), probe(200)

        def seconds(self, run):
            return run()

    timings = Scripted().time({"rival": lambda: 2.0}, rounds)
    assert (timings.seconds, timings.bytes_per_second, timings.flops_per_second) == ({"rival": 2.0}, 30, 200)


def test_a_ratio_pairs_the_turns_of_each_round():
    """The medians alone, of 2 and 8, would give 4."""
    timings = timing.Timings({"ours": [1, 2, 9], "theirs": [8, 3, 18, 99]}, [10, 10, 1], [1, 1, 1], "FMA")
    assert timings.ratio("ours", "theirs") == (2, 1.5, 8)
    assert timings.per_call(2).share("ours", moved_bytes=4) == "80% of read"
