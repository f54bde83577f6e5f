"""The traffic that the options ask for: built in, or one of upstream's datasets."""

import argparse
import random
import re
import shutil
import statistics
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy
from vllm.benchmarks.datasets import SampleRequest, get_samples
from vllm.tokenizers import TokenizerLike

from vllm_overlay.cli.compare.text import Text
from vllm_overlay.cli.flags.parsed import Flags
from vllm_overlay.cli.flags.parser import dataset_parser
from vllm_overlay.cli.folder import temporary_folder
from vllm_overlay.cli.serving.traffic import Arrivals, Conversations, Listed, Load, Traffic
from vllm_overlay.cli.status import note

SHARED_OPTIONS = ("seed", "trust_remote_code")  # Of the server and of the dataset.
_CLIENTS, _PROMPTS_PER_CLIENT = 32, 16
_ARRIVALS_S, _MIN_ARRIVALS = 60, 5
_MADE_UP = ("random", "random-mm", "prefix_repetition")  # These read no file.
_UNFIT = {"random-rerank": "generates no text", "timed_trace": "sets its own times"}


@dataclass(frozen=True)
class Dataset(Listed):
    title: str
    samples: Sequence[SampleRequest] = field(repr=False)

    @property
    def name(self) -> str:
        prompt = statistics.fmean(sample.prompt_len for sample in self.samples)
        answer = statistics.fmean(sample.expected_output_len for sample in self.samples)
        return f"{self._clients}, {prompt:.0f}/{answer:.0f} from {self.title}"

    @property
    def footprint(self) -> float:
        return statistics.fmean(s.prompt_len + s.expected_output_len / 2 for s in self.samples)

    def requests(self, running: int, seed: int) -> list[tuple[SampleRequest, bool]]:
        """Each sample once. The first answers are cut short, so that they do not end together."""
        if self.arrivals:
            return [(sample, False) for sample in self.samples]
        first = [
            replace(sample, expected_output_len=1 + sample.expected_output_len * index // running)
            for index, sample in enumerate(self.samples[:running])
        ]
        return [(sample, False) for sample in (*first, *self.samples[running:])]


def check_options(args: argparse.Namespace, dataset: Flags) -> None:
    """Refuses an option that would do nothing."""

    def given(*names: str) -> list[str]:
        return [f"--{name.replace('_', '-')}" for name in names if getattr(args, name) is not None]

    options = [*map(dataset.name_of, dataset.without(SHARED_OPTIONS).groups)]
    if "dataset_name" not in dataset.groups:
        if idle := options + given("backend"):
            raise ValueError(f"{idle[0]} is for a dataset. Add --dataset-name.")
    elif idle := given("traffic", "shared_len"):
        raise ValueError(f"{idle[0]} is for the built-in traffic. Leave it or --dataset-name out.")
    if args.traffic != "conversations" and (
        idle := given("conversations", "turns", "question_len")
    ):
        raise ValueError(f"{idle[0]} needs --traffic conversations.")
    if args.request_rate:
        if args.max_concurrency:
            raise ValueError(
                "--max-concurrency would hold --request-rate back, and hide the wait. Give one."
            )
        if args.num_prompts and args.num_prompts < _MIN_ARRIVALS:
            raise ValueError(f"--request-rate needs --num-prompts {_MIN_ARRIVALS} or more.")
        return
    clients = args.max_concurrency or _CLIENTS
    if args.num_prompts and args.num_prompts < 2 * clients:
        raise ValueError(
            f"{clients} clients need --num-prompts {2 * clients} or more for a steady load. Raise "
            "that, or lower --max-concurrency."
        )
    if args.conversations and args.conversations < clients:
        raise ValueError(
            f"{clients} clients need as many --conversations. Add some, or lower --max-concurrency."
        )


def traffic_of(
    args: argparse.Namespace, dataset: Flags, tokenizer: TokenizerLike, text: Text
) -> Traffic:
    clients = args.max_concurrency or _CLIENTS
    count = args.num_prompts or _PROMPTS_PER_CLIENT * clients
    common = {"temperature": args.temperature}
    if rate := args.request_rate:
        count = args.num_prompts or max(_MIN_ARRIVALS, round(_ARRIVALS_S * rate))
        common["arrivals"] = Arrivals(rate, count)
    if "dataset_name" in dataset.groups:
        options = dataset_parser().parse_args(dataset.words())
        options.num_prompts = count
        samples = _samples(args, options, tokenizer)
        chat = args.backend == "openai-chat"
        return Dataset(clients, options.dataset_name, samples, chat=chat, **common)
    common |= {"text": text.tokens, "shared": args.shared_len or 0}
    prompt, answer = args.input_len or 1024, args.output_len or 256
    tokens = count * answer // clients
    if args.traffic != "conversations":
        return Load(clients, prompt, answer, tokens, **common)
    shape = (prompt, args.question_len or 100, answer, args.turns or 8)
    return Conversations(clients, args.conversations or 3 * clients, *shape, tokens, **common)


def fitted(traffic: Traffic, max_len: int) -> Traffic:
    """The traffic without the requests that are too long for the server."""
    advice = f"the server's {max_len:,} tokens. Ask for shorter ones, or raise --max-model-len."
    if not isinstance(traffic, Dataset):
        assert isinstance(traffic, Load | Conversations)
        if traffic.max_tokens > max_len:
            raise ValueError(f"the traffic's requests reach {traffic.max_tokens:,}, over {advice}")
        return traffic
    samples = [s for s in traffic.samples if s.prompt_len + s.expected_output_len <= max_len]
    if not samples:
        raise ValueError(f"each of the dataset's requests is over {advice}")
    if left_out := len(traffic.samples) - len(samples):
        note(f"Leaving out {left_out} requests of the dataset, which are over {max_len:,} tokens.")
    return replace(traffic, samples=samples)


def _samples(
    args: argparse.Namespace, options: argparse.Namespace, tokenizer: TokenizerLike
) -> list[SampleRequest]:
    name = options.dataset_name
    if name in _UNFIT:
        raise ValueError(f"the dataset {name} {_UNFIT[name]}. Choose another --dataset-name.")
    if name in _MADE_UP and options.dataset_path:
        raise ValueError(f"the dataset {name} reads no --dataset-path. Try sharegpt or custom.")
    if args.input_len and not name.startswith("random"):
        raise ValueError(f"--input-len does not apply to the dataset {name}. Leave it out.")
    options.backend = args.backend or "openai"
    options.random_input_len = args.input_len or options.random_input_len
    for option in vars(options):
        if args.output_len and option.endswith("_output_len"):
            setattr(options, option, args.output_len)
    random.seed(options.seed)
    numpy.random.seed(options.seed)
    samples = _load(options, tokenizer)
    if not (samples := [sample for sample in samples if sample.expected_output_len > 0]):
        raise ValueError(f"the dataset {name} gave no request. Check its file and its options.")
    if options.backend == "openai" and any(sample.multi_modal_data for sample in samples):
        raise ValueError(f"the dataset {name} has media. Add --backend openai-chat.")
    return samples


def _load(options: argparse.Namespace, tokenizer: TokenizerLike) -> list[SampleRequest]:
    """Loads a dataset. An error may hold the whole file, so only its start is shown."""
    source = options.dataset_path or options.dataset_name
    is_json = options.dataset_name == "sharegpt" or source.endswith(".jsonl")
    try:
        with temporary_folder("graft-compare-") as folder:
            if options.dataset_path and is_json:  # Upstream's readers refuse a BOM.
                options.dataset_path = str(folder / Path(source).name)
                with (
                    open(source, encoding="utf-8-sig") as file,
                    open(options.dataset_path, "w", encoding="utf-8") as copy,
                ):
                    shutil.copyfileobj(file, copy)
            return get_samples(options, tokenizer)
    except UnicodeDecodeError:
        raise ValueError(f"the dataset {source} is not UTF-8 text. Save it as UTF-8.") from None
    except Exception as error:  # Each dataset has errors of its own, and some need a package.
        words = re.split(r"\{['\"]", str(error))[0]  # A row of the file may follow.
        reason = textwrap.shorten(f"{type(error).__name__}: {words}", 300)
        raise ValueError(f"the dataset {source} does not load: {reason}") from None
