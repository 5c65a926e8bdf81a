"""Which steps and checkpoints are on a run's line, against a model that copies each line whole."""

from hypothesis import given, settings
from hypothesis import strategies as st

from grug.rundir.lines import Lines, Rollback


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 50)), min_size=1, max_size=8))
def test_lines_agree_with_copying_each_whole(moves):
    """In each move the run trains some steps, perhaps none, and goes back to any step that it has ever saved."""
    saved, rollbacks, line, trained, attempt = {}, [], (), (), 0
    for steps, choice in [(3, 0), *moves]:
        for _ in range(steps):
            line = (*line, (len(rollbacks), len(line) + 1))
            saved[line[-1]] = line
        if steps:
            trained, attempt = line, attempt + 1
        parent, step = list(saved)[choice % len(saved)]
        rollbacks.append(Rollback(step, parent, (), attempt, 0))
        line, lines = saved[parent, step], Lines(rollbacks)
        assert {each for each in saved if not lines.is_superseded(*each)} == set(line)
        assert lines.last_shared_step() == len(set(line) & set(trained))
