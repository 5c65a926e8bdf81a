import pytest

from grug.checkpoint.arrays.dotted import dotted, summarise


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("(root)", ""),
        (".params['layers'][0].weight", "params.layers.0.weight"),
        (r"""['a][.b']["it's"]['\'"\n']""", "a][.b.it's.'\"\n"),
        ("[(1, 'x')][-1][<Stage.WARM: 1>].w", "(1, 'x').-1.<Stage.WARM: 1>.w"),
    ],
)
def test_a_dotted_name_has_the_keys_of_the_path(path, name):
    assert dotted(path) == name


def test_a_summary_names_whole_subtrees_and_runs_of_layers_and_nothing_else():
    names = [f"{top}.layers.{n}.{leaf}" for top in ("params", "average") for n in range(48) for leaf in ("w", "bias")]
    chosen = [name for name in names if name.startswith("average") or (name.endswith("bias") and ".7." not in name)]
    assert summarise([*chosen, "params.layers.7.w", "step"], [*names, "step", "steps"]) == [
        "params.layers.{0-6,8-47}.bias (47 arrays)",
        "average (96 arrays)",
        "params.layers.7.w",
        "step",
    ]
    assert summarise(["block_9.w", "block_10.w", "block_01.w"], ["block_9.b", "block_10.b", "block_01.b"]) == [
        "block_{9-10}.w (2 arrays)",
        "block_01.w",
    ]
