import bz2
import gzip
import json
import lzma
import re
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import zstandard
from support.corpora import PROSE, check, config_of, own_folder, text, tokens, write  # noqa: F401
from support.harness import ROOT

from grug.errors import ConfigError
from grug.train.data import building, checks, documents
from grug.train.data.gang import Gang
from grug.train.data.opening import DataOpener

COMPRESS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstandard.compress}


@pytest.fixture
def bpe():
    """A tokenizer.json that truncates, as published ones may, and the same tokenizer without that."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([PROSE] * 3, vocab_size=300, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.enable_truncation(8)
    tokenizer.save("tokenizer.json")
    tokenizer.no_truncation()
    return tokenizer


def test_the_default_corpus_is_english_and_leaves_no_cache(tmp_path):
    manual = text()
    assert len(manual) > 300_000 and manual.count(" the ") > 3000
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", COMPRESS)
def test_text_and_jsonl_are_read_through_every_compression(suffix):
    compress, long = COMPRESS[suffix], PROSE * 3000
    # Two streams in one file, as `cat` or a parallel compressor makes.
    records = compress(b'{"text": "one"}\r\n\n{"text": ""}\n') + compress(json.dumps({"text": long}).encode())
    paths = write(f"a.txt{suffix}", compress(long.encode())), write(f"b.jsonl{suffix}", records)
    assert text(*paths) == f"{long}\n\none\n\n{long}\n\n"


def test_globs_folders_and_urls_expand_in_sorted_order(tmp_path):
    for name in ("d/b.txt", "d/a.txt", "d/sub/c.txt", "d/.hidden", "e[1].txt", f"memory://{tmp_path.name}/f.txt"):
        write(name, name.rsplit("/")[-1][0])
    assert text("d/*.txt", "e[1].txt", "d", f"memory://{tmp_path.name}/*").split() == list("abeabcf")


def test_a_byte_order_mark_and_half_a_surrogate_pair_do_no_harm():
    path = write("a.jsonl", '\ufeff{"body": "x\\ud83dy"}')
    assert text(path, write("b.txt", "\ufeffz"), text_key="body") == "x?y\n\nz\n\n"


def test_check_names_every_path_that_matches_nothing():
    with pytest.raises(ConfigError) as error:
        check(config_of("gone.txt", write("here.txt", "text"), "none/*.jsonl", "nowhere://x"))
    assert [problem.split()[1] for problem in error.value.problems] == ["cannot", "gone.txt", "none/*.jsonl"]
    with pytest.raises(ConfigError, match=r"trainer\.data\.tokenizer: gone\.json does not exist"):
        check(config_of(tokenizer="gone.json"))


@pytest.mark.slow
def test_check_imports_neither_jax_nor_numpy():
    command = [sys.executable, ROOT / "tests/programs/modules_imported_by.py", "grug.train.data.checks"]
    imported = set(subprocess.check_output(command, text=True).split())
    assert "grug.train.data.sources" in imported and not {"jax", "numpy"} & imported


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "fine"}\n\n{"text": oops}\n', "a.jsonl:3: not valid JSON"),
        ("a.jsonl", b'{"text": "\xff"}', "a.jsonl:1: not valid JSON"),
        (
            "a.jsonl",
            '{"body": "x"}',
            "Set trainer.data.text_key; the fields here are: body",
        ),
        ("a.jsonl", '{"text": null}', 'a.jsonl:1: "text" is not a string'),
        ("a.json", '["text"]', "a.json:1: not a JSON object"),
        ("a.txt", b"line\n" * 20_000 + b"\xff", "a.txt:20001: not UTF-8"),
        ("a.txt", "", "the corpus has 0 tokens"),
        *((f"a{end}", COMPRESS[end](PROSE.encode())[:-9], f"not a whole {end} file") for end in COMPRESS if end),
        *((f"a{end}", PROSE, f"not a whole {end} file") for end in COMPRESS if end),
    ],
    # Compressed bytes can hold the time, and parallel workers must agree on every test's name.
    ids=lambda value: "bytes" if isinstance(value, bytes) else str(value)[:20],
)
def test_bad_data_is_an_error_that_names_its_place(name, content, message, tmp_path):
    with pytest.raises(ConfigError, match=re.escape(message)):
        tokens(write(name, content))
    assert not list(tmp_path.glob("cache/**/index.json")) or not content


def test_an_endless_jsonl_line_is_refused_before_it_fills_memory(monkeypatch):
    monkeypatch.setattr(documents, "MAX_RECORD_BYTES", 2**20)
    with pytest.raises(ConfigError, match=r"a\.json:2: the line is over 1 MiB"):
        tokens(write("a.json", "\n[" + "1," * 2**20))


def test_a_corpus_needs_one_whole_sequence_and_its_last_target():
    path = write("a.txt", "abc")
    assert len(tokens(path, sequence=4)) == 5
    with pytest.raises(ConfigError, match="needs at least 6"):
        tokens(path, sequence=5)


def test_runs_that_start_together_share_a_cache_and_a_changed_file_is_tokenized_again(capsys):
    path = write("a.txt", PROSE * 20_000)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(text, [path] * 4)) == {PROSE * 20_000 + "\n\n"}
    assert "Tokenizing" in capsys.readouterr().err
    assert text(path) == PROSE * 20_000 + "\n\n"
    assert "Tokenizing" not in capsys.readouterr().err
    assert text(write(path, "changed")) == "changed\n\n"


def test_an_unwritable_cache_names_its_setting():
    path = write("a.txt", PROSE)
    with pytest.raises(ConfigError, match=r"trainer\.data\.cache_dir: cannot write"):
        tokens(path, cache_dir="a.txt/cache")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz"])
def test_memory_stays_far_below_the_size_of_the_corpus(name, monkeypatch):
    monkeypatch.setattr(building, "PART_CHARACTERS", 2**16)
    content = (json.dumps({"text": PROSE * 100}) + "\n").encode() * 2000
    write(name, gzip.compress(content, 1) if name.endswith(".gz") else content)
    tracemalloc.start()
    try:
        with DataOpener(config_of(name), Gang()).open() as data:
            peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < data.corpora["trainer.data.paths"].tokens / 8


def test_a_hugging_face_tokenizer_gives_the_ids_of_the_whole_text(bpe):
    long, end = PROSE * 6000, [bpe.token_to_id("<|endoftext|>")]
    path = write("a.txt", long)
    assert text(path) == long + "\n\n"
    assert tokens(path, tokenizer="tokenizer.json") == bpe.encode(long).ids + end


def test_text_that_spells_a_special_token_stays_text(bpe):
    ids = tokens(write("a.txt", "a <|endoftext|> b"), tokenizer=".")
    assert ids.count(bpe.token_to_id("<|endoftext|>")) == 1


def test_a_tokenizer_larger_than_the_vocabulary_gives_the_size_that_works(bpe):
    with pytest.raises(ConfigError, match=f"vocab to at least {bpe.get_vocab_size()}"):
        tokens(tokenizer="tokenizer.json", vocab=256)


def test_a_file_that_is_not_a_tokenizer_is_named():
    with pytest.raises(ConfigError, match=r"cannot load other\.json"):
        tokens(tokenizer=write("other.json", "{}"))


def test_a_missing_tokenizers_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ConfigError, match=re.escape("grug-launch[tokenizers]")):
        tokens(tokenizer=write("tokenizer.json", "{}"))


def parquet(name, rows=None, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), name, row_group_size=rows, compression="zstd")
    return name


@pytest.mark.parametrize("kind", [pyarrow.string(), pyarrow.large_string(), pyarrow.dictionary("int32", "string")])
def test_parquet_gives_the_tokens_of_the_same_documents_in_jsonl(kind):
    texts = [f"{number} {PROSE}" * (number % 3) for number in range(700)]
    path = parquet("a.parquet", 300, id=range(700), body=pyarrow.array(texts, kind))
    same = write("a.jsonl", "\n".join(json.dumps({"body": each}) for each in texts))
    assert tokens(path, text_key="body") == tokens(same, text_key="body")


def test_parquet_that_cannot_be_used_names_the_place(monkeypatch):
    with pytest.raises(ConfigError, match=r'a\.parquet: no "text" column.*here are: id, body'):
        tokens(parquet("a.parquet", id=[1], body=["x"]))
    with pytest.raises(ConfigError, match=r'b\.parquet, row 2: "text" is not a string'):
        tokens(parquet("b.parquet", text=["x", None]))
    with open("b.parquet", "rb") as whole, pytest.raises(ConfigError, match=r"c\.parquet: not a whole Parquet file"):
        tokens(write("c.parquet", whole.read()[:-20]))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ConfigError, match=re.escape("grug-launch[parquet]")):
        check(config_of("a.parquet"))


@pytest.mark.parametrize("cluster", [[], ["cluster.address=auto"]])
def test_the_check_finds_each_file_that_cannot_be_read(cluster, tmp_path):
    parquet("bad.parquet", body=["x"])
    files = {"good.txt": PROSE, "bad.arrow": b"\xff\xff", "bad.jsonl.gz": "{}", "bad.jsonl": "{}", "bad.bin": b"\1\0"}
    for name, content in files.items():
        write(name, content)
    with pytest.raises(ConfigError) as error:
        check(config_of("good.txt"), "trainer.eval.paths=[bad.*]", *cluster)
    assert sorted(re.findall(r"/(bad[\w.]+\w)", str(error.value))) == sorted(
        path.name for path in tmp_path.glob("bad.*")
    )
    assert not (tmp_path / "cache").exists()


def test_for_a_cluster_the_check_leaves_what_is_not_on_this_machine_to_the_workers():
    config = config_of("/only/on/the/nodes/*.jsonl", tokenizer="/only/on/the/nodes/tokenizer.json")
    check(config, "cluster.address=auto")
    with pytest.raises(ConfigError, match="matches no file"):
        check(config)


def test_among_many_files_the_check_takes_one_of_each_kind(monkeypatch):
    monkeypatch.setattr(checks, "MOST_FILES", 3)
    for number in range(20):
        write(f"d/{number:02}.txt", PROSE)
    write("d/01.png", b"\x89PNG")
    with pytest.raises(ConfigError, match=r"01\.png:1: not UTF-8"):
        check(config_of("d"))
