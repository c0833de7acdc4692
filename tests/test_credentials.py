"""No credential reaches a log, a message, a file or a folder's name."""

import logging
import traceback

import pytest
from torch.utils.data import TensorDataset

import turret
from tests.helpers import classify, examples, trainer
from turret.callbacks import Branch, TensorBoard
from turret.checkpoint.places import Url
from turret.credentials import masked, scrubbed
from turret.integrations.object_storage.cache import copy_of

SECRET = "dummy-s3cr3t"


def everything_in(folder):
    return "".join(str(path) + (path.read_text("latin-1") if path.is_file() else "") for path in folder.rglob("*"))


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://ann:{}@host/db",
        "sftp://ann:7/{}@host",
        "https://ann@mail.org:{}@host",
        "https://{}@host/repo",
        "https://host/a?b=1&X-Amz-Signature={}",
        "host=a password='{}'",
        "Bearer {}",
    ],
)
def test_a_credential_within_a_text_is_masked(text):
    assert scrubbed(f"at {text.format(SECRET)} now").count("***") == 1
    assert SECRET not in repr(turret.TowerError(text.format(SECRET)))


def test_ordinary_settings_are_kept():
    kept = {"pad_token": "<pad>", "max_tokens": 512, "url": "http://host:80/a?page=2", "sizes": (1, "ann@mail.org")}
    assert masked(kept) == kept


@pytest.mark.slow
def test_settings_reach_no_file_or_log_and_a_resume_takes_the_scripts(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", f"{SECRET}-4")

    def renew(run):
        run.settings.update(api_key=f"{SECRET}-2", hub={"accessToken": f"{SECRET}-3", "page": run.step})

    def train(steps):
        run = trainer(run_dir=tmp_path, callbacks=[TensorBoard(), turret.at(2, renew)])
        run.settings.update(api_key=SECRET, hub={"accessToken": SECRET, "page": 0}, login=f"{SECRET}-4")
        run.fit(steps)
        return run.settings

    with caplog.at_level(logging.INFO, "turret"):
        train(2)
        assert train(3) == {"api_key": SECRET, "hub": {"accessToken": SECRET, "page": 2}, "login": f"{SECRET}-4"}
    assert "settings/api_key=***" in caplog.text and SECRET not in caplog.text + everything_in(tmp_path)


def test_a_header_that_a_callback_renews_is_not_saved(tmp_path):
    data = TensorDataset(*examples())
    data.headers = {"Authorization": "Bearer first"}
    renew = turret.at(1, lambda _: data.headers.update(Authorization=f"Bearer {SECRET}"))
    trainer(data=data, batch_size=32, callbacks=[renew], run_dir=tmp_path).fit(2)
    assert SECRET not in everything_in(tmp_path)


def test_a_towers_error_is_quoted_without_its_credential():
    def tower(model, x, y, address=f"https://ann:{SECRET}@host"):
        raise ConnectionError(address)

    with pytest.raises(turret.TowerError, match=r"https://\*\*\*@host") as caught:
        trainer(tower=tower).fit(1)
    assert SECRET not in "".join(traceback.format_exception(caught.value, chain=False))


def test_a_password_that_looks_like_a_port_and_a_path_is_masked(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TURRET_CACHE", str(tmp_path / "cache"))
    url = f"memory://ann:7/{SECRET}@host/{tmp_path.name}"
    trainer(run_dir=url).fit(1)
    trainer(tower=classify, callbacks=[Branch(url)], run_dir=tmp_path / "branch", progress=True).fit(2)
    assert SECRET not in capsys.readouterr().err + everything_in(tmp_path)
    assert copy_of(Url("sftp://host:22/first@adam")) != copy_of(Url("sftp://host:22/second@adam"))
