import pytest

from actline import InputError, UsageError
from actline.tasks.labels import read_labels

EXPECTED = ["Tai chi", "café au lait", "cut, then fold"]


@pytest.mark.parametrize(
    "text",
    [
        "Tai chi\ncafé au lait\ncut, then fold",
        "\ufeffTai chi\r\n\r\n café au lait \r\ncut, then fold\r\n",
        "Label\nTai chi\ncafé au lait\ncut, then fold\n",
        "# mine\nTai chi\ncafé au lait\ntai_chi\ncut, then fold\n",
    ],
)
def test_label_file_tolerates_whitespace_header_and_comments(tmp_path, text):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    assert read_labels("labels.txt") == EXPECTED


@pytest.mark.parametrize(
    ("content", "cause"), [(b"\n\n", "no labels"), ("run\nwalk".encode("utf-16"), "UTF-8")]
)
def test_invalid_label_file_names_cause(tmp_path, content, cause):
    (tmp_path / "labels.txt").write_bytes(content)
    with pytest.raises(InputError, match=f"labels.txt.*{cause}"):
        read_labels("labels.txt")


@pytest.mark.parametrize(
    "text",
    [
        'Label;;\nTai chi;;\n;;\n"café au lait";;\n"cut, then fold";;\n',
        'id,name\n0,Tai chi\n1,café au lait\n2,"cut, then fold"',
    ],
)
def test_csv_is_parsed_as_table(tmp_path, text):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    assert read_labels("labels.csv") == EXPECTED


@pytest.mark.parametrize(
    "labels", [["action", "dialogue"], ["dialogue", "action"], ["dunk", "3 point shot"]]
)
@pytest.mark.parametrize("name", ["labels.txt", "labels.csv"])
def test_first_line_is_not_mistaken_for_header(tmp_path, labels, name):
    (tmp_path / name).write_text("\n".join(labels))
    assert read_labels(name) == labels


def test_missing_file_is_not_parsed_as_label():
    with pytest.raises(InputError, match=r"missing\.txt"):
        read_labels("missing.txt")


def test_comma_separated_labels():
    assert read_labels("run, Walk ,,") == ["run", "Walk"]
    assert len(read_labels(",".join(f"label {i}" for i in range(900)))) == 900
    with pytest.raises(UsageError):
        read_labels(" , ")
