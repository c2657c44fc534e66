"""`rollscope plan`, and its formulas against the bytes of real tensors."""

import json

import pytest
import transformers

from benchmarks import memory
from rollscope_core import command_line
from workbench.cli import plan_command

QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28}
QWEN_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152_064}
QWEN_3B = {"hidden_size": 2048, "intermediate_size": 11_008, "num_hidden_layers": 36}
QWEN_3B |= {"num_attention_heads": 16, "num_key_value_heads": 2, "tie_word_embeddings": True}
LARGE = "model.train_layers=null model.dtype=bfloat16 sampling.backend=vllm"
GRPO = f"math-grpo {LARGE} sampling.max_new_tokens=8192"
SEARCH_PPO = (
    f"search-ppo {LARGE} critic.kind=separate batch.groups=16 batch.group_size=8 "
    "sampling.max_new_tokens=1500 sampling.max_total_tokens=5000 loss.entropy_coef=0.001 "
    "warmup.steps=0"
)


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    """Directories that hold a config.json and no weights."""
    directory = tmp_path_factory.mktemp("configs")
    for name, sizes in (("7b", QWEN_7B), ("3b", QWEN_3B)):
        transformers.Qwen2Config(**sizes).save_pretrained(directory / name)
    transformers.MixtralConfig(num_hidden_layers=2).save_pretrained(directory / "experts")
    return directory


@pytest.fixture
def planned(configs, capsys):
    def run(arguments, model, gpus, memory=80):
        options = [f"model.name={configs / model}", f"--gpus={gpus}", f"--gpu-memory={memory}"]
        assert (
            command_line.invoke_command(
                plan_command.main, "plan", [*arguments.split(), *options, "--json"]
            )
            == 0
        )
        return json.loads(capsys.readouterr().out)

    return run


def test_7b_grpo_fits_eight_gpus_by_sharding_and_recomputing(planned):
    report = planned(GRPO, "7b", 8)
    assert report["parameters"] == 7_615_616_512
    assert report["fits"] and report["strategy"] == "fsdp" and report["gradient_checkpointing"]
    assert sum(report["parts"].values()) == pytest.approx(report["peak_gb"])
    update = report["phases"]["update"]
    assert update["optimizer"] == pytest.approx(7.6156 * 8 / 8, rel=1e-4)
    assert report["checkpoint_gb"] == pytest.approx(7.6156 * 12, rel=1e-4)
    assert report["phases"]["generation"]["vLLM"] == 24 and "vLLM" not in update


def test_oversized_run_gets_minimal_overrides(planned):
    report = planned(f"{GRPO} parallel.strategy=ddp", "7b", 8)
    assert not report["fits"] and report["change"] == ["parallel.strategy=fsdp"]
    report = planned(GRPO, "7b", 1)
    assert report["change"] == ["model.lora.rank=16"] and "on 4 GPUs" in report["summary"]
    assert planned(f"{GRPO} model.lora.rank=16", "7b", 1)["fits"]
    assert "No small change" in planned(GRPO, "7b", 1, memory=8)["summary"]


@pytest.mark.parametrize(
    ("settings", "output", "change"),
    [
        ("vllm.tensor_parallel=2", "needs vllm.servers", "vllm.servers=1"),
        ("vllm.memory_fraction=0.1", "at most 8.0 GB is available", "vllm.memory_fraction=null"),
    ],
)
def test_engine_that_cannot_start_does_not_fit(planned, settings, output, change):
    report = planned(f"{GRPO} {settings}", "7b", 8)
    assert not report["fits"] and output in report["summary"] and report["change"] == [change]


def test_oversized_engine_gets_tensor_parallel_server(planned):
    report = planned(f"{GRPO} sampling.max_new_tokens=512", "7b", 64, memory=20)
    assert report["change"] == ["vllm.servers=1", "vllm.tensor_parallel=2"]


def test_3b_ppo_with_a_critic_fits_eight_gpus(planned):
    report = planned(SEARCH_PPO, "3b", 8)
    assert report["fits"] and report["tokens"] == 5000
    assert report["checkpoint_gb"] == pytest.approx(2 * 3.086 * 12, rel=1e-3)


def test_reward_model_and_retrieval_encoder_are_counted(planned, configs):
    transformers.BertConfig().save_pretrained(configs / "bert")
    size_gb = pytest.approx(4 * 109_482_240 / 1e9)
    assert (
        planned(f"sentiment-grpo reward.model={configs / 'bert'}", "3b", 8)["parts"]["reward model"]
        == size_gb
    )
    search = f"{SEARCH_PPO} retrieval.encoder={configs / 'bert'}"
    assert (
        planned(f"{search} retrieval.device=cuda", "3b", 8)["parts"]["retrieval encoder"] == size_gb
    )
    assert "retrieval encoder" not in planned(search, "3b", 8)["parts"]


def test_untraceable_model_has_activation_estimate(planned):
    assert planned(GRPO, "experts", 8)["phases"]["update"]["activations"] > 1


@pytest.mark.parametrize(
    ("arguments", "output"),
    [("model.name=/no/model", "Set model.name to"), ("--gpu-memory=80000000000", "is in GB")],
)
def test_invalid_input_is_reported(arguments, output, capsys):
    assert command_line.invoke_command(plan_command.main, "plan", arguments.split()) == 2
    assert output in capsys.readouterr().err


@pytest.mark.long
def test_fsdp_halves_memory_as_estimated(tmp_path):
    model = memory.save_model("12M", tmp_path)
    single_process, two_processes = (
        memory.measure_memory(model, count, "batch.groups=2") for count in (1, 2)
    )
    for got in (single_process, two_processes):
        for category in memory.RESIDENT_CATEGORIES:
            assert got["planned"][category] == pytest.approx(got[category], rel=0.01), category
        assert sum(got["planned"].values()) == pytest.approx(got["peak"], rel=0.1)
    assert sum(two_processes[category] for category in memory.RESIDENT_CATEGORIES) <= 0.6 * sum(
        single_process[category] for category in memory.RESIDENT_CATEGORIES
    )
