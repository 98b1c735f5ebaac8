"""What counts as a secret, and what must be left alone."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from instep.records.results import CheckResult, Finding, Verdict
from instep.records.secrets import Concealer

X = "s3cr3tV4lu3Xy9"


@pytest.mark.parametrize(
    "line",
    [
        "--api-key|X",
        "--token=X",
        "--hf_token|X",
        "--wandbApiKey|X",
        "--key|X",
        "--use_auth_token|X",
        "wandb.api_key=X",
        "+db.password=X",
        "--set|logger.token=X",
        "env|AWS_SECRET_ACCESS_KEY=X|python",
        "bash|-c|KEY=X python train.py",
        "bash|-c|export MY_TOKEN='X'; python train.py",
        'bash|-c|python train.py --password "X" --lr 1',
        "bash|-c|wandb login X && python train.py",
        "bash|-c|curl -u me:X https://example.invalid",
        "--db=postgres://u:X@db.invalid/x",
        "redis://:X@db.invalid",
        "https://example.invalid/data?a=1&token=X&b=2",
        "https://example.invalid/data?x-amz-signature=X",
        "--header|Authorization: Bearer X",
        '--config|{"lr": 0.1, "api_key": "X"}',
    ],
)
def test_a_secret_in_arguments_is_concealed_there_and_in_what_the_script_prints(line):
    words = line.split("|")
    concealer = Concealer.of(given := [word.replace("X", X) for word in words])
    assert concealer.words(given) == [word.replace("X", "***") for word in words]
    assert concealer.text(f"401 for {X}!") == "401 for ***!"


@pytest.mark.parametrize(
    "line",
    [
        "--max-tokens|512",
        "--max-tokens|100000000",
        "--tokenizer|gpt2",
        "--tokenizer|meta-llama/Llama2Tokenizer7b",
        "TOKENIZERS_PARALLELISM=false",
        "--key|loss",
        "--metric-key|val_top1_accuracy",
        "--key|layer1.0.conv1.weight",
        "--sort-key|efficientnetb0",
        "--pad-token|<pad>",
        "--eos_token|endoftext",
        "--mask-token=[MASK]",
        "--eos-token-id|50256",
        "--token|1",
        "--use-auth-token|true",
        "--use-auth-token|--epochs|3",
        "--token-file|tokens/mine",
        "--credentials|service.json",
        "--forward-pass|checkpointed",
        "bash|-c|python train.py --api-key $API_KEY --token ${TOKEN}",
        "wandb.api_key=${oc.env:KEY}",
        "tcp://127.0.0.1:29500",
        "ssh://git@example.invalid:22/a@b",
        "KEY=val/top1_acc5",
        "--cache-key|resnet50v2imagenet1k",
        "--job|task-0123456789abcdef0123456789abcdef",
        "docker://ubuntu:22.04@sha256:0123",
        "--revision|0123456789abcdef0123456789abcdef01234567",
    ],
)
def test_ordinary_values_stay(line):
    words = line.split("|")
    concealer = Concealer.of(words)
    assert concealer.words(words) == words
    assert concealer.text(" ".join(words)) == " ".join(words)


@pytest.mark.parametrize("value", ["hunter2-hunter2", "supersecretvalue", "sk_live_abc123", "ab/cd12345", "$Ecret99"])
def test_a_secret_need_not_look_random(value):
    assert Concealer.of(words := ["bash", "-c", f"KEY='{value}' python"]).words(words)[2] == "KEY='***' python"
    assert Concealer().text(f"postgres://u:{value}@host/db") == "postgres://u:***@host/db"


def test_variables_of_the_case_and_of_the_shell_count_by_name_and_by_shape(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "from-the-shell")
    monkeypatch.setenv("DATABASE_URL", "postgres://me:p%40ssw0rd@db.invalid")
    monkeypatch.setenv("USE_TOKEN", "1")
    concealer = Concealer.of(
        env={"MY_TOKEN": "hunter2", "MODE": "training"}, known=[("ANY", "from-a-block"), ("N", "1")]
    )
    text = "from-the-shell p@ssw0rd hunter2 from-a-block training 1"
    assert concealer.text(text) == "*** *** *** *** training 1"


def test_a_password_that_is_a_common_word_is_concealed_only_after_its_name():
    concealer = Concealer.of(words := ["--split", "test", "--db-password", "test"])
    assert concealer.words(words) == ["--split", "test", "--db-password", "***"]
    assert concealer.text("test accuracy, db_password='test'") == "test accuracy, db_password='***'"


def test_names_and_verdicts_stay_even_if_a_secret_is_spelled_like_them():
    finding = Finding(cause="accuracy", stage="metric", metric="accuracy", message="the password accuracy")
    check = CheckResult(check="accuracy", verdict=Verdict.FAIL, summary="", findings=[finding])
    concealed = Concealer.of(["--password", "accuracy"]).record(check)
    finding.message = "the password ***"
    assert concealed == check


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=20), st.integers(8, 14))
def test_a_secret_is_concealed_however_python_quotes_it_and_wherever_it_is_cut(middle, cut):
    concealer = Concealer.of(["--password", secret := f"{X}{middle}{X[::-1]}"])
    assert concealer.excerpt(f"{secret} {secret!r}").replace('"', "'") == "*** '***'"
    assert concealer.excerpt(f"{secret[-cut:]} and {secret[:cut]}... or {secret[:cut]}") == "*** and ***... or ***"
