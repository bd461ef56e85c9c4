"""Store URLs and paths as people write them."""

import os
import pwd
import traceback

import pytest

from dramatiq_fence import Fence
from dramatiq_fence.errors import SettingError
from dramatiq_fence.stores import open_store


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("query", ["?timeout=5", "?timeout=5&check_same_thread=false", "?"])
def test_sqlites_parameters_are_no_part_of_the_files_name(query):
    open_store(f"sqlite:///f.db{query}").migrate()
    assert os.listdir() == ["f.db"]


def test_a_file_that_already_has_them_in_its_name_keeps_its_records():
    open_store("sqlite:///f.db%3Ftimeout=5").migrate()
    open_store("sqlite:///f.db?timeout=5").migrate()
    assert os.listdir() == ["f.db?timeout=5"]


@pytest.mark.parametrize("url", ["sqlite:///~/f.db", "sqlite:///~nobody-here/f.db"])
def test_a_tilde_without_a_home_is_refused(url, monkeypatch):
    monkeypatch.delenv("HOME", raising=False)
    # As in a container that runs under a user id of its own choosing.
    unknown = max(user.pw_uid for user in pwd.getpwall()) + 12_345
    monkeypatch.setattr(os, "getuid", lambda: unknown)
    with pytest.raises(SettingError, match="absolute path, or set HOME"):
        Fence(url)
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("url", "says"),
    [
        ("sqlite:///f.db?mode=ro", "'mode' is unknown. It takes timeout"),
        ("memory://?size=1", "'size' is unknown. It takes none"),
        ("redis://host?usrname=a", "'usrname' is unknown. Did you mean username.*It takes db, "),
        ("redis://host?ssl=true", "start the URL with rediss://"),
        ("rediss://host?ssl_ca_cert=a", "Did you mean ssl_ca_certs"),
        ("postgresql://host/db?ssl_mode=require", "'ssl_mode' is unknown. Did you mean sslmode"),
        ("postgresql://host/db?colour=red", "'colour' is unknown. It takes application_name, "),
        ("redis-cluster://host", r"redis-cluster:// is not a known kind.*redis\.RedisCluster"),
        ("sentinel://host", r"redis\.Sentinel"),
        ("mysql://host", "mysql:// is not a known kind.*postgresql://"),
    ],
)
def test_an_error_says_what_is_accepted_instead(url, says):
    with pytest.raises(SettingError, match=says):
        Fence(url)


@pytest.mark.parametrize(
    "start", ["redis://", "rediss://", "unix:///", "postgresql://", "sqlite:///", "what://"]
)
@pytest.mark.parametrize(
    "rest",
    [
        "host?password=s3cret&s3cret",
        "host?password=s3cret&s3cret=s3cret",
        "host?password=s3cret&s3cret=s3cret&db=1",
        "host?password=s3cret&ssl_cert_reqs=s3cret",
        "host?sslpassword=s3cret&s3cret=s3cret",
        "host?pwd=s3cret&s3cret=s3cret",
        "host?password:s3cret",
        "app:s3cret/?s3cret&s3cret=s3cret@host",
        "app:s3cret?s3cret&s3cret@host?colour=red",
    ],
)
def test_no_part_of_a_password_with_an_ampersand_is_shown(start, rest):
    with pytest.raises(SettingError) as caught:
        Fence(start + rest)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("scheme", ["redis", "postgresql"])
@pytest.mark.parametrize("password", ["a&b", "a&b=c"])
def test_the_error_says_how_to_write_an_ampersand(scheme, password):
    with pytest.raises(SettingError, match="write & as %26"):
        Fence(f"{scheme}://host?password={password}")
