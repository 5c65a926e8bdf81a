"""Both ways against the real `transformers`. `scripts/test-optional transformers` runs these."""

import numpy as np
import pytest
from support import pretrained
from support.harness import LOCAL
from support.pretrained import QUICK, STANDING_STILL, TOLERANCE, starting_from

import grug

REASON = "optional: run scripts/test-optional transformers"
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)
samples = pytest.importorskip("support.write_sample", reason=REASON)

TEXT = "the quick  brown fox\njumps over the naïve 言葉"
LAYERS = {
    "mixtral": ["qk_norm=none", "head_dim=24"],
    "qwen3_moe": ["qk_norm=per_head", "head_dim=24", "renormalize_top_k=false"],
    "olmoe": ["qk_norm=full"],
}


def their_logits(folder, tokens):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()) and model.dtype == torch.float32
    with torch.no_grad():
        return model(torch.as_tensor(tokens)).logits.numpy()


def our_logits(cli, overrides, tokens):
    model = grug.load("tiny", overrides, shell={}).config.trainer.model
    return pretrained.logits_of(model, grug.restore(cli.run_dir, subtree="params"), tokens)


@pytest.mark.parametrize("family", pretrained.FAMILIES)
def test_an_imported_model_computes_what_transformers_does_and_goes_back_with_its_tokenizer(cli, family):
    model, out = cli.folder / "model", cli.folder / "out"
    samples.write_sample(family, model)
    tokenizer, known = pretrained.write_tokenizer(model), np.load(model / "logits.npz")
    (corpus := cli.folder / "corpus.txt").write_text("".join(map(chr, known["tokens"].ravel() % 26 + 97)))

    cli.run(LOCAL, *QUICK, *STANDING_STILL, *starting_from(model), f"trainer.data.paths={corpus}")
    cli("export", cli.run_dir, out)

    assert np.abs(our_logits(cli, starting_from(model), known["tokens"]) - known["logits"]).max() < TOLERANCE
    assert np.abs(their_logits(out, known["tokens"]) - known["logits"]).max() < TOLERANCE
    loaded = transformers.AutoTokenizer.from_pretrained(out)
    assert loaded(TEXT).input_ids == tokenizer.encode(TEXT).ids
    assert (loaded.bos_token_id, loaded.eos_token_id) == (1, 2)
    assert loaded.apply_chat_template([{"role": "user", "content": "fox"}], tokenize=False) == "fox"


@pytest.mark.parametrize("family", pretrained.FAMILIES)
def test_transformers_computes_what_a_trained_model_does_and_its_loss_is_the_runs(cli, family):
    out, tokens = cli.folder / "out", np.array([list(TEXT.encode())])
    # One window of text, so that every row of every batch is known.
    (corpus := cli.folder / "corpus.txt").write_text(TEXT)
    settings = [f"trainer.model.{each}" for each in (*LAYERS[family], "capacity_factor=null", "rope_theta=777")]
    data = [f"trainer.data.paths={corpus}", f"trainer.data.sequence={tokens.size - 1}"]

    cli.run(LOCAL, *QUICK, *settings, *data, "run.steps=6", "checkpoint.every_steps=5")
    cli("export", cli.run_dir, out)
    cli("export", cli.run_dir, cli.folder / "five", "--from", 5)

    assert transformers.AutoConfig.from_pretrained(out).model_type == family
    assert np.abs(their_logits(out, tokens) - our_logits(cli, settings, tokens)).max() < TOLERANCE
    logits = torch.as_tensor(their_logits(cli.folder / "five", tokens))[0, :-1]
    loss = torch.nn.functional.cross_entropy(logits, torch.as_tensor(tokens)[0, 1:]).item()
    assert cli.losses()[-1] == (6, pytest.approx(loss, abs=TOLERANCE))
    loaded = transformers.AutoTokenizer.from_pretrained(out)
    assert loaded(TEXT).input_ids == tokens[0].tolist() and loaded.decode(tokens[0]) == TEXT
