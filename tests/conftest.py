import decimal
import gc
import os
import shutil
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from uuid import uuid4

import pytest
from hypothesis import HealthCheck, settings

import browsing
import postgres_server
import s3_server
import served
from scenario import Cli, Shop, catalog

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that has been imported


@pytest.fixture(autouse=True)
def _no_ambient_decimal_context():
    """Any sum that leans on the caller's decimal context fails loudly."""
    with decimal.localcontext(prec=1, traps=[decimal.Inexact, decimal.InvalidOperation]):
        yield


@pytest.fixture(scope="session")
def postgres():
    binaries = postgres_server.find_binaries()
    if binaries is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("PostgreSQL's server binaries are not installed")
    with postgres_server.running(binaries, fsync="off") as server:
        yield server


@pytest.fixture(scope="session")
def s3_environment(tmp_path_factory):
    if not (program := shutil.which("weed")):
        pytest.skip("SeaweedFS's `weed` is not on the PATH")
    with s3_server.running(program, tmp_path_factory.mktemp("s3") / "server", "files") as found:
        yield found


@pytest.fixture
def s3(s3_environment, monkeypatch):
    """The address of an empty folder, on an S3 server on loopback."""
    for name, value in s3_environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://files/{uuid4().hex}"


@pytest.fixture(params=["disk", "s3"])
def any_folder(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3")
    (tmp_path / "drop").mkdir()
    return str(tmp_path / "drop")


@pytest.fixture(params=["sqlite", "postgresql"])
def new_location(request, tmp_path):
    """Gives places for new books, on each database in turn."""
    numbers = count()
    with ExitStack() as stack:
        if request.param == "sqlite":
            yield lambda: str(tmp_path / f"books{next(numbers)}.db")
        else:
            server = request.getfixturevalue("postgres")
            yield lambda: stack.enter_context(server.database())


@pytest.fixture(scope="session")
def empty_file(tmp_path_factory):
    """Copying new books is much quicker than making them."""
    Shop(str(path := tmp_path_factory.mktemp("empty") / "books.db")).disconnect()
    return path


@pytest.fixture(scope="session")
def empty_database(postgres):
    with postgres.database() as url:
        Shop(url).disconnect()
        yield url.rpartition("/")[2]


@pytest.fixture(params=["sqlite", "postgresql"])
def shop(request, tmp_path, empty_file):
    """Sandbox books on each database."""
    with ExitStack() as stack:
        if request.param == "sqlite":
            location = str(shutil.copy(empty_file, tmp_path / "shop.db"))
        else:
            server, template = map(request.getfixturevalue, ["postgres", "empty_database"])
            location = stack.enter_context(server.database(template))
        yield stack.enter_context(Shop(location))


@pytest.fixture
def lite(tmp_path, empty_file):
    """Sandbox books on SQLite, for what the database has no part in."""
    with Shop(str(shutil.copy(empty_file, tmp_path / "lite.db"))) as opened:
        yield opened


@pytest.fixture
def site(lite, tmp_path):
    """The server on a thread of this process, on SQLite books that have the usual catalog."""
    lite.terms(catalog())
    with served.on_a_thread(lite.at("03-20"), tmp_path) as running:
        yield running


@pytest.fixture
def any_site(shop, tmp_path):
    """As `site`, on each database."""
    shop.terms(catalog())
    with served.on_a_thread(shop.at("03-20"), tmp_path) as running:
        yield running


@pytest.fixture
def own_postgres_site(postgres, tmp_path):
    """A PostgreSQL server that the test may stop, and a site on it."""
    with (
        postgres_server.running(postgres.binaries, fsync="off") as server,
        Shop(server.url()) as shop,
    ):
        shop.terms(catalog())
        with served.on_a_thread(shop.at("03-20"), tmp_path) as running:
            yield server, running


@pytest.fixture(scope="module")
def browser():
    if browsing.find_chromium() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with browsing.chromium() as launched:
        yield launched


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Cli()


@pytest.fixture(scope="session")
def public_data():
    folder = Path(
        os.environ.get("METERBOOK_TEST_DATA") or Path(__file__).parents[2] / "shared/data"
    )
    if not folder.is_dir():
        pytest.skip("the public usage files are not here; set METERBOOK_TEST_DATA to their folder")
    return folder
