"""URLs, the pool, transactions and errors."""

import subprocess

import pytest
import sqlalchemy as sa
from sqlalchemy import exc, orm

from hudi_flight_server.server import Server
from tests.support.access import make_token, write_users
from tests.support.docs import blocks

pytestmark = pytest.mark.sqlalchemy


class Base(orm.DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    balance: orm.Mapped[int]


@pytest.fixture
def bank(engine):
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session:
        session.add_all([Account(id=1, balance=10), Account(id=2, balance=20)])
        session.commit()
    return engine


def balances(engine):
    with engine.connect() as connection:
        return dict(connection.execute(sa.select(Account.id, Account.balance)).all())


def test_the_guide_runs(server, capsys):
    names = {}
    for block in blocks("sqlalchemy.md"):
        if block.language == "python":
            exec(block.text.replace("127.0.0.1:8815", server.url.removeprefix("grpc://")), names)
            assert block.notes.get("prints", "") in capsys.readouterr().out
    names["engine"].dispose()


def test_a_session_commits_and_rolls_back(bank):
    with orm.Session(bank) as session:
        first, second = session.scalars(sa.select(Account).order_by(Account.id))
        first.balance, second.balance = 5, 25
        session.flush()
        assert session.scalar(sa.select(sa.func.min(Account.balance))) == 5
        assert balances(bank) == {1: 10, 2: 20}
        session.rollback()
        assert first.balance == 10
        session.delete(second)
        session.execute(sa.insert(Account), [{"id": 3, "balance": 1}, {"id": 4, "balance": 2}])
        session.commit()
    assert balances(bank) == {1: 10, 3: 1, 4: 2}


def test_a_connection_is_usable_after_a_conflict(bank):
    add_one = sa.update(Account).values(balance=Account.balance + 1)
    with bank.connect() as late:
        late.execute(add_one)
        with bank.begin() as early:
            early.execute(add_one)
        with pytest.raises(exc.OperationalError) as caught:
            late.commit()
        assert caught.value.orig.code == "conflict"
        late.rollback()
        late.execute(add_one)
        late.commit()
    assert balances(bank) == {1: 12, 2: 22}


def test_rows_that_break_a_constraint_change_nothing(bank):
    new = {"id": 3, "balance": 0}
    cases = [
        ([new, {"id": 2, "balance": 0}], 'duplicate key "2": it is in "accounts" already'),
        ([new, new], 'duplicate key "3": it comes twice'),
        ([{"balance": 0}], 'lack the key column "id"'),
        ([{"id": None, "balance": 0}], '"id"'),
        ([{"id": 3, "balance": None}], '"balance" is NOT NULL'),
    ]
    with bank.begin() as connection:
        for rows, message in cases:
            with pytest.raises(exc.IntegrityError, match=message):
                connection.execute(Account.__table__.insert(), rows)
        connection.execute(sa.update(Account).filter_by(id=1).values(balance=11))
        for_another = Account.__table__.insert().prefix_with("OR IGNORE", dialect="sqlite")
        with pytest.raises(exc.IntegrityError):  # an error that was dealt with lets it commit
            connection.execute(for_another, [new, new])
    with orm.Session(bank) as session:
        session.add(Account(balance=0))
        with pytest.raises(exc.IntegrityError, match="key column"):
            session.commit()
    assert balances(bank) == {1: 11, 2: 20}


def test_executemany_is_one_commit(bank, db):
    table = db.table(f"{bank.url.database}.accounts")
    before = len(table.history())
    rows = [{"id": id, "balance": 0} for id in range(2, 2000)]
    with bank.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        upsert = Account.__table__.insert().prefix_with("OR REPLACE")
        assert connection.execute(upsert, rows).rowcount == len(rows)
    assert len(table.history()) == before + 1
    assert sum(balances(bank).values()) == 10


def test_errors_have_their_classes_and_our_messages(bank):
    cases = [
        ("SELECT * FROM acounts", exc.ProgrammingError, "did you mean"),
        ("CREATE TABLE accounts (id INT)", exc.ProgrammingError, "already"),
        ("UPDATE accounts SET balance = 1.5", exc.DataError, '"balance"'),
        ("SELECT error('late') FROM accounts", exc.ProgrammingError, "late"),
        ("SELECT * FROM accounts FOR UPDATE", exc.NotSupportedError, "cannot be run"),
        ("SAVEPOINT one", exc.NotSupportedError, "savepoints"),
    ]
    with bank.connect() as connection:
        for statement, kind, message in cases:
            with pytest.raises(kind, match=message):
                connection.exec_driver_sql(statement)


def test_a_lost_server_invalidates_connections(tmp_path):
    with Server(tmp_path) as server:
        url = f"{server.url.replace('grpc', 'hudi+flight')}?retries=0"
        engine = sa.create_engine(url)
        connection, idle = engine.connect(), engine.connect()
        pooled = idle.connection.dbapi_connection
        idle.close()
        assert connection.scalar(sa.select(1)) == 1
    with pytest.raises(exc.OperationalError) as caught:
        connection.scalar(sa.select(1))
    assert caught.value.connection_invalidated
    connection.close()
    with pytest.raises(engine.dialect.dbapi.OperationalError):
        engine.dialect.do_ping(pooled)
    engine.dispose()


def test_a_token_and_tls(tmp_path):
    line = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 "
    line += "-subj /CN=server -addext subjectAltName=IP:127.0.0.1 -keyout key -out crt"
    subprocess.run(line.split(), cwd=tmp_path, check=True, capture_output=True)
    users = write_users(tmp_path / "users.toml", etl={"*": "read"})
    crt, key = tmp_path / "crt", tmp_path / "key"
    with Server(tmp_path / "lake", tls_cert=crt, tls_key=key, token_file=users) as server:
        address = f"{server.url.removeprefix('grpc+tls://')}?tls_ca={crt}"
        engine = sa.create_engine(f"hudi+flight://:{make_token('etl')}@{address}")
        assert make_token("etl") not in repr(engine)
        with engine.connect() as connection:
            assert connection.scalar(sa.select(sa.func.current_user())) == "etl"
        engine.dispose()
        with pytest.raises(exc.OperationalError) as caught:
            sa.create_engine(f"hudi+flight://:wrong@{address}").connect()
        assert caught.value.orig.code == "unauthenticated"


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("127.0.0.1?token=secret", "password's place"),
        ("secret@127.0.0.1", "password's place"),
        ("127.0.0.1?ssl=true", 'no option "ssl"'),
        ("127.0.0.1?tls=maybe", "cannot be 'maybe'"),
    ],
)
def test_a_bad_url_is_refused(rest, message):
    with pytest.raises(exc.ArgumentError, match=message):
        sa.create_engine(f"hudi+flight://{rest}")
