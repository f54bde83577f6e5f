"""`vllm-graft dotcache calibrate` and `report`. A build may lack the feature that they import."""

import argparse
import os
import sys
import traceback
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_overlay.cli.secrets import Secrets, refuse_credentials
from vllm_overlay.cli.serving.redaction import redacted_output
from vllm_overlay.cli.status import FAILED, PASSED, UsageError, cannot_run, note
from vllm_overlay.cli.text_file import read_text

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

    from vllm_overlay.cli.flags.parsed import Flags

HELP = "calibrate DotCache, or print a shadow-mode report"
# More text than this changes the statistics no further.
_MAX_PROMPTS = 8
# Enough for those prompts at 16 characters a token.
_MAX_CHARACTERS = 2**17


def _measure_on(worker: "Worker", prompts: list[list[int]]) -> object:
    from vllm_overlay.dotcache.calibration.measuring import measure_rank

    return measure_rank(worker, prompts)


def _read_sample(path: Path) -> str:
    return read_text(path, _MAX_CHARACTERS)


def _engine_flags(words: list[str]) -> "Flags":
    """The flags of one plain engine with DotCache. Its file serves every type of DotCache."""
    from vllm_overlay.cli.flags.parsed import Flags
    from vllm_overlay.cli.flags.stock import without_backend
    from vllm_overlay.cli.isolation import REASONING, isolated
    from vllm_overlay.dotcache.declaration import FEATURE

    flags, left_out = isolated(Flags.read(words))
    names = [*REASONING, *(name for name in flags.groups if name.startswith("data_parallel_"))]
    if (dtype := flags.for_server().kv_cache_dtype) not in FEATURE.cache_types:
        names += ["kv_cache_dtype", "kv_cache_dtype_skip_layers"] * (dtype != "auto")
        dtype = FEATURE.cache_types[-1]
    left_out += [flags.name_of(name) for name in names if name in flags.groups]
    flags = flags.without(names) | Flags.read(["--kv-cache-dtype", dtype, "--enforce-eager"])
    if "kv_cache_dtype_skip_layers" not in flags.groups and without_backend(flags).groups:
        left_out.append("the attention backend")
        flags |= without_backend(flags)
    if left_out:
        note(f"Leaving out {', '.join(left_out)}: calibrate needs a plain engine with DotCache.")
    return flags


def _calibrate(args: argparse.Namespace) -> None:
    if not args.out.parent.is_dir():
        raise ValueError(f"{args.out.parent} is not a folder. Make it, or choose another --out.")
    if args.out.is_dir():
        raise ValueError(f"{args.out} is a folder. Give --out the name of a file.")
    text = _read_sample(args.text) if args.text else None
    from vllm_overlay.cli.isolation import isolated_environment

    # In one process, a function can be sent to the workers.
    environment = isolated_environment(os.environ) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    os.environ.clear()
    os.environ.update(environment)
    from vllm import EngineArgs, LLMEngine

    from vllm_overlay.dotcache.calibration.measuring import join_ranks
    from vllm_overlay.dotcache.calibration.sample import CALIBRATION_TOKENS, sample_tokens

    served = _engine_flags(args.engine_flags).for_server()  # The front end's flags have no effect.
    served.model = args.model
    engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(served))
    if text is None:
        tokens = sample_tokens(engine.vllm_config.model_config)
    elif len(tokens := engine.get_tokenizer().encode(text)) < 256:
        raise ValueError(f"{args.text} has {len(tokens)} tokens. Give it 256 or more.")
    size = min(len(tokens), CALIBRATION_TOKENS)
    prompts = [tokens[start : start + size] for start in range(0, len(tokens) - size + 1, size)]
    ranks = engine.collective_rpc(_measure_on, args=(prompts[:_MAX_PROMPTS],))
    if not any(ranks):
        raise ValueError(
            "no layer uses DotCache, so nothing was written. Check --kv-cache-dtype-skip-layers."
        )
    join_ranks(engine.vllm_config, ranks).save(args.out)
    print(f"wrote {args.out}")


def _report(args: argparse.Namespace) -> None:
    import requests

    from vllm_overlay.dotcache.shadow.report import shadow_report

    url = args.server.rstrip("/").removesuffix("/metrics") + "/metrics"
    refuse_credentials("the server's address", url := url if "://" in url else f"http://{url}")
    try:
        (response := requests.get(url, timeout=30)).raise_for_status()
    except OSError as error:
        raise ValueError(
            f"{url} cannot be read: {error}. Give a running server's address."
        ) from None
    print(shadow_report(response.text))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    calibrate = actions.add_parser(
        "calibrate", help="write a calibration file", allow_abbrev=False,
        epilog="Other flags go to the engine, as for vllm serve.",
    )  # fmt: skip
    calibrate.set_defaults(engine_flags=[], parser=calibrate)
    calibrate.add_argument("model")
    calibrate.add_argument("--out", type=Path, required=True, metavar="FILE")
    calibrate.add_argument("--text", type=Path, metavar="FILE", help="a sample of your traffic")
    report = actions.add_parser("report", help="print a shadow-mode server's report")
    report.add_argument("server", help="as in http://localhost:8000")


def execute(args: argparse.Namespace, build: dict[str, Any]) -> int:
    if "dotcache" not in build["features"]:
        return cannot_run("this build has no dotcache. Build with ./build.sh, without --only.")
    secrets = Secrets([])
    try:
        secrets = Secrets.of(getattr(args, "engine_flags", []))
        with redacted_output(secrets.redact) if secrets else nullcontext():
            (_calibrate if args.action == "calibrate" else _report)(args)
    except BrokenPipeError:
        raise
    except UsageError as error:
        args.parser.error(secrets.redact(str(error)))
    except (ValueError, OSError) as error:
        note(f"dotcache: error: {secrets.redact(str(error))}")
        return FAILED
    except Exception:  # The engine's own, whose message may repeat a flag.
        sys.stderr.write(secrets.redact(traceback.format_exc()))
        return FAILED
    return PASSED
