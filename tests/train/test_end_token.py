import json
from dataclasses import replace

import pytest
import tokenizers
from support.corpora import check, config_of, own_folder, read_all, tokens, write  # noqa: F401

from grug.cli.main import main
from grug.errors import ConfigError
from grug.huggingface.export.tokenizer import exported_tokenizer
from grug.train.data.gang import Gang
from grug.train.data.opening import DataOpener
from grug.train.data.tokenizer_files import read_files

WORDS = ["[UNK]", "a", "b", "</s>", "<|endoftext|>", "<|im_end|>", "[SEP]", "[CLS]"]
BERT = tokenizers.processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=[("[CLS]", 7), ("[SEP]", 6)])
BEGINS = tokenizers.processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 7)])


def folder(special=(), processor=None, words=WORDS, **beside):
    """It drops white space, as BERT's does. `beside` has the content of other JSON files."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(special))
    if processor:
        tokenizer.post_processor = processor
    write("model/tokenizer.json", tokenizer.to_str())
    for name, content in beside.items():
        write(f"model/{name}.json", "\ufeff" + json.dumps(content))
    return "model"


def ending(tokenizer, **settings):
    ids = tokens(write("a.txt", "a b a"), tokenizer=tokenizer, **settings)
    assert ids[:3] == [1, 2, 1]
    return [WORDS[each] for each in ids[3:]]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {"special": WORDS[3:], "tokenizer_config": {"eos_token": "<|im_end|>"}, "config": {"eos_token_id": 3}},
            "<|im_end|>",
        ),
        ({"tokenizer_config": {"eos_token": None}, "special_tokens_map": {"eos_token": {"content": "</s>"}}}, "</s>"),
        ({"config": {"eos_token_id": [4, 5]}}, "<|endoftext|>"),
        ({"tokenizer_config": {"sep_token": "[SEP]"}}, "[SEP]"),
        ({"processor": BERT}, "[SEP]"),
        ({"processor": BEGINS, "special": ["[CLS]", "</s>"]}, "</s>"),
    ],
)
def test_documents_end_with_the_token_that_the_tokenizer_declares(files, expected):
    assert ending(folder(**files)) == [expected]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "nothing would separate the documents"),
        ({"special": WORDS[3:5]}, r"whether <\|endoftext\|> or </s> ends"),
        ({"tokenizer_config": {"eos_token": "<end>"}}, "eos_token in tokenizer_config.json is '<end>'"),
        ({"config": {"eos_token_id": 99}}, "eos_token_id in config.json is 99"),
        ({"tokenizer_config": [1]}, "no JSON object"),
    ],
)
def test_a_spelling_alone_decides_nothing_and_the_user_can(files, message):
    with pytest.raises(ConfigError, match=message):
        check(config_of(tokenizer=folder(**files)))
    assert [ending("model", end_token=given) for given in ("[CLS]", 6, "")] == [["[CLS]"], ["[SEP]"], []]


def test_the_users_token_must_be_one_token_and_may_lie_beyond_the_bytes():
    assert tokens(write("a.txt", "ab"), end_token=256) == [97, 98, 256]
    with pytest.raises(ConfigError, match="'<end>' is no token of bytes"):
        tokens("a.txt", end_token="<end>")
    with pytest.raises(ConfigError, match="needs a token to stop at, and documents end with a blank line"):
        check(config_of(), "trainer.model.attend_across_documents=false")


def test_a_run_keeps_the_token_that_it_began_with_unless_the_user_sets_one(capsys):
    config = config_of(write("a.txt", "a b a"), tokenizer=folder(config={"eos_token_id": 5}))
    with DataOpener(config, Gang()).open() as data:
        saved = json.loads(json.dumps(data.record))
    folder(config={"eos_token_id": 6})
    assert (read_all(config)[-1], read_all(config, saved=saved)[-1]) == (6, 5)
    assert "warning" not in capsys.readouterr().err
    given = replace(config, trainer=replace(config.trainer, data=replace(config.trainer.data, end_token=7)))
    assert read_all(given, saved=saved)[-1] == 7
    assert "the corpus has changed" in capsys.readouterr().err


def test_a_checkpoint_that_records_no_token_goes_on_with_the_corpus_that_it_had(capsys):
    words = [*(f"w{n}" for n in range(300)), "</s>"]
    path = write("a.txt", " ".join(f"w{n * n % 300}" for n in range(100_001)))
    config = config_of(path, tokenizer=folder(words=words, config={"eos_token_id": 7}))
    assert read_all(config, saved="100,002 tokens with the checksum 0431f301")[-1] == 300
    assert "warning" not in capsys.readouterr().err


def test_the_plan_shows_the_token_and_its_origin_or_why_it_cannot(capsys):
    words = ["plan", "tiny", f"trainer.data.tokenizer={folder(tokenizer_config={'sep_token': '[SEP]'})}"]
    assert main(words) == 0
    assert "Each document ends with '[SEP]', id 6 (sep_token in tokenizer_config.json)" in capsys.readouterr().out
    assert main([*words, "trainer.data.end_token=3", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)["trainer"]["end_token"]
    assert shown == {"ids": [3], "text": "</s>", "origin": "trainer.data.end_token"}
    assert main(["plan", "tiny", "trainer.data.tokenizer=/on/the/nodes.json"]) == 0
    assert "/on/the/nodes.json does not exist" in capsys.readouterr().err


def test_an_export_names_the_token_that_training_used():
    files = read_files(folder(processor=BERT), {})
    assert [exported_tokenizer(files, "model", given).token_ids["eos_token_id"] for given in (None, 5)] == [6, 5]
