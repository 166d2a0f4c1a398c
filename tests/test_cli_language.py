"""`minilow generate`, and `minilow quantize` on a language model."""

import json
from pathlib import Path

import pytest

from minilow import cli, inference, models
from tests.support.llamas import TEXT, transformer, write_checkpoint


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(tmp_path / "llama")
    Path("text.txt").write_text(TEXT * 9, "utf-8")

    def run(line):
        cli.main(line.split())
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in line else printed

    return run


def test_generate_prints_the_decoders_text(command):
    model = models.Transformer.from_pretrained("llama")
    ids = list(inference.Decoder(model).generate(model.tokenizer.encode("To"), 9))
    assert command("generate llama To --count 9") == model.tokenizer.decode(ids) + "\n"
    drawn = [command(f"generate llama To --count 9 --temperature 2 --seed {seed}") for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]


def test_from_a_folder_to_a_file_to_text_to_gguf(command):
    pytest.importorskip("gguf")
    found = command("quantize llama text.txt small.npz --weight-bits 4 --json")
    assert found["bytes"] == Path("small.npz").stat().st_size and len(found["weakest"]) == 5
    assert 0.5 < found["perplexity"] / found["original_perplexity"] < 2
    assert "/blocks/0/up/scales" in inference.load("small.npz").tensors()
    assert command("generate small.npz To --count 5").strip()
    command("convert small.npz small.gguf")
    Path("windows.txt").write_bytes((TEXT * 9).replace("\n", "\r\n").encode("utf-8-sig"))
    assert "perplexity: " in command("quantize llama windows.txt direct.gguf --weight-bits 4")
    assert Path("direct.gguf").read_bytes() == Path("small.gguf").read_bytes()


def test_a_tokenizer_that_gguf_cannot_hold_is_refused_before_quantising(command, monkeypatch):
    pytest.importorskip("gguf")
    write_checkpoint(Path("llama"), eos_token_id=None)
    monkeypatch.setattr("minilow.quantize", None)
    with pytest.raises(SystemExit, match="cannot export GGUF: its tokenizer must have end_ids"):
        command("quantize llama text.txt m.gguf")


@pytest.mark.parametrize(
    "line, words",
    [
        ("generate bare.npz To", "has no tokenizer"),
        ("generate absent To", "neither a folder nor"),
        ("generate small.gguf To", "MODEL must be a frozen .npz file"),
        ("convert llama m.gguf", "goes through `minilow quantize` first"),
        ("generate llama To --seed -1", "--seed must be"),
        ("generate llama To --top-p 0", "top_p"),
        (f"generate llama {'x' * 41}", "context is 40 tokens"),
        ("generate llama To --count 99", "context of 40 tokens is full"),
        ("quantize llama wide.txt m.npz", "wide.txt must be text in UTF-8"),
        ("quantize llama short.txt m.npz", "80 tokens or more"),
        ("quantize llama text.txt m.onnx", "OUT must be"),
        ("quantize llama llama m.npz", "must be a text file"),
    ],
)
def test_errors(command, line, words):
    inference.Decoder(transformer()).frozen.save("bare.npz")
    Path("wide.txt").write_text(TEXT * 9, "utf-16")
    Path("short.txt").write_text("To be")
    with pytest.raises(SystemExit, match=words):
        command(line)
