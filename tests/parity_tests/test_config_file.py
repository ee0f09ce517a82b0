"""Config files as people write them, and as they should not."""

import pytest

from parity_tests import read_config

TEXTS = {
    "train.yaml": "# Café\nOptimizer: Lion\nlearning_rate: 1e-3\ndata: &d {a: [1]}\ntest: *d\n",
    "TRAIN.YML": "---\nOptimizer: Lion\nlearning_rate: '1e-3'\n...\n",
    "train.json": '{\n"Optimizer": "Lion",\n"learning_rate": 1e-3, "title": "Café"}',
    "train.toml": '# Café\nOptimizer = "Lion"\nlearning_rate = 1e-3\n[data]\na.b = 1\n',
}
BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}, *a{i}]}}\n" for i in range(40)
)


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_an_encoding_or_a_line_ending_is_read_or_named(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(TEXTS[name], encoding, newline=newline)
    breaks_toml = name.endswith("toml") and (encoding != "utf-8" or newline == "\r")
    if breaks_toml or (encoding == "cp1252" and not TEXTS[name].isascii()):
        cause = "no byte-order mark, and its lines must end in" if breaks_toml else "(?i)utf-8"
        with pytest.raises(ValueError, match=cause):
            read_config(tmp_path / name)
    else:
        config = read_config(tmp_path / name)
        assert (config["Optimizer"], float(config["learning_rate"])) == ("Lion", 1e-3)


REFUSED = {
    "large.yaml": ("#" * 1_000_001, "larger than the limit of 1 MB"),
    "deep.yaml": ("a: " + "[" * 32 + "]" * 32, "nested more than 32 deep"),
    "deepest.yaml": ("a: " + "[" * 500_000, " nest"),  # The parser may give up first.
    "deep.json": ("[" * 500_000, "nested more than 32 deep"),
    "just_too_deep.json": ('{"a":' * 33 + "1" + "}" * 33, "nested more than 32 deep"),
    "deep.toml": ("a = " + "[" * 500_000, "nested more than 32 deep"),
    "dotted.toml": ("a." * 400_000 + "a = 1", "nested more than 32 deep"),
    "cycle.yaml": ("a: &a [*a]", "nested more than 32 deep"),
    "aliases.yaml": (BOMB, "aliases expand past"),
    "code.yaml": ("a: !!python/object/apply:builtins.len [[]]", r"python/object.*line 1"),
    "tag.yaml": ("a: !!bool maybe", "not valid YAML"),
    "two.yaml": ("a: 1\n---\na: 2", "found another document at line 2"),
    "broken.yaml": ("a: 1\n b: 2", "line 2"),
    "broken.json": ('{\n"a": }', "line 2"),
    "comment.json": ('// Mine\n{"a": 1}', "line 1.* near '// Mine"),
    "broken.toml": ("a = 1\nb =\n", "line 2"),
    "tab.yaml": ("a:\n\tb: 1", r"line 2, '\\tb: 1'"),
    "pasted.yaml": ("a:\xa01\nb: 2", "no-break space"),
    "binary.yaml": ("\0", "not valid YAML"),
    "empty.yaml": ("", "holds nothing"),
    "empty.json": ("", "Expecting value: line 1"),
    "list.yaml": ("- 1", "holds a list"),
    "train.ini": ("a = 1", r"must end in one of \.yaml"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal_is_one_line_with_the_file_and_the_cause(tmp_path, name):
    text, cause = REFUSED[name]
    (tmp_path / name).write_text(text, "utf-8")
    with pytest.raises(ValueError, match=f"^cannot read .*{name}: .*{cause}.*$"):
        read_config(tmp_path / name)


def test_the_limits_themselves_are_allowed(tmp_path):
    (tmp_path / "a.json").write_text(('{"a":' * 32 + "1" + "}" * 32).ljust(1_000_000))
    assert list(read_config(tmp_path / "a.json")) == ["a"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "lr: 1\nseed: 0\nlr: 2", "lr is given twice, on lines 1 and 3"),
        ("a.yaml", "optim:\n  lr: 1\n  'lr': 1", "optim.lr is given twice"),
        ("a.yaml", "groups: [{lr: 1, lr: 2}]", "groups.lr is given twice"),
        ("a.json", '{"optim": {"lr": 1, "lr": 2}}', "lr is given twice"),
        ("a.toml", "lr = 1\nlr = 2\n", "Cannot overwrite a value .at line 2"),
        ("a.toml", "[optim]\nlr = 1\n[optim]", "'optim'.* twice"),
        ("a.toml", "optim = {lr = 1, lr = 2}", "key 'lr'"),
        ("a.yaml", "warmup_steps: 0100", "warmup_steps is 0100, .* base 8"),
        ("a.yaml", "Total-Steps: 010_000", "Total-Steps is 010_000, .* base 8"),
        ("a.yaml", "train: {max_steps: 1:30}", "train.max_steps is 1:30, .* base 60"),
        ("a.yaml", "lr: 1:30.5", "lr is 1:30.5, .* base 60"),
        ("a.yaml", "n: &n 010\noptimizer_kwargs: {slice_p: *n}", "slice_p is 010"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_key(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_config(tmp_path / name)


def test_what_only_resembles_an_ambiguity_is_read(tmp_path):
    text = (
        "umask: 022\ntime: 1:30\nbase: &b {lr: 1, wd: 0}\nrun: {<<: *b, lr: 00.5, max_steps: 007}"
    )
    (tmp_path / "a.yaml").write_text(text)
    assert read_config(tmp_path / "a.yaml")["run"] == {"lr": 0.5, "wd": 0, "max_steps": 7}
