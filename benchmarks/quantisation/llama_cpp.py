"""Goes the whole way with llama.cpp: converts to GGUF, quantises to Q4_0 and scores."""

import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.quantisation.scoring import TEXT

# llama-perplexity scores the second half of each chunk, so these are 4,096 tokens.
_CHUNK, _CHUNKS = 512, 16


def _run(*command: Any) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def compare(converter: Path, folders: dict[str, Path], work: Path) -> dict[str, Any]:
    """File sizes and scores. The first folder is the source."""
    text, logits = work / "text.txt", work / "logits.bin"
    text.write_text(TEXT, encoding="utf-8")
    score = "llama-perplexity", "-c", _CHUNK, "--kl-divergence-base", logits, "-m"
    results: dict[str, Any] = {}
    for name, folder in folders.items():
        full, rounded = work / "full.gguf", work / "q4_0.gguf"
        _run(sys.executable, converter, folder, "--outtype", "f32", "--outfile", full)
        if not results:
            _run(*score, full, "-f", text, "--chunks", _CHUNKS)
        _run("llama-quantize", full, rounded, "Q4_0")
        printed = _run(*score, rounded, "--kl-divergence")
        divergence, perplexity = (
            float(re.findall(rf"Mean +{label} *: *([\d.]+)", printed)[0])
            for label in ("KLD", r"PPL\(Q\)")
        )
        results[name] = {
            "megabytes": rounded.stat().st_size / 1e6,
            "divergence": divergence,
            "perplexity": perplexity,
        }
    return results
