"""Fuzzes one parser with atheris: `python -m fuzz TARGET [libFuzzer flags]`.

The corpus grows under build/fuzz/TARGET. An input that fails is saved beside that folder, and
`python -m fuzz TARGET FILE` runs it again.
"""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["router"]):
    from fuzz.mutate import mutator
    from fuzz.targets import TARGETS


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"usage: python -m fuzz {'|'.join(TARGETS)} [libFuzzer flags]")
    program, name, *arguments = sys.argv
    target = TARGETS[name]
    corpus = Path("build/fuzz") / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    if all(argument.startswith("-") for argument in arguments):
        arguments.append(str(corpus))
    flags = [f"-artifact_prefix={corpus}-", "-timeout=10", "-max_len=16384", *arguments]
    # Fuzz() replaces atheris.Mutate, so it has to be looked up late.
    mutate = mutator(target.codec, lambda data, size: atheris.Mutate(data, size))
    atheris.Setup([program, *flags], target.run, custom_mutator=mutate)
    atheris.Fuzz()


main()
