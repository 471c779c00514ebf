PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt

# Tests start hundreds of processes, and each would compile every library again.
unexport PYTHONDONTWRITEBYTECODE

SPARK := .venv-spark
SPARK_VERSION := 3.5.8
HUDI_BUNDLE := hudi-spark3.5-bundle_2.12
HUDI_JARS := $(foreach release,1.2.0 1.0.2 0.15.0,$(SPARK)/jars/$(HUDI_BUNDLE)-$(release).jar)

OLD_SPARK := .venv-old-spark
OLD_SPARK_VERSIONS := 3.1.2 3.3.4
OLD_JARS := org.apache.spark:spark-avro_2.12:3.1.2 org.apache.hudi:hudi-spark3-bundle_2.12:0.10.0 \
	$(addprefix org.apache.hudi:hudi-spark3.3-bundle_2.12:,0.12.2 0.14.0)

PYSPARK := .venv-pyspark

DBT := .venv-dbt

LOWEST := .venv-lowest

JARS := .venv-jars
JDBC_VERSION := 18.3.0
ARROW_JDBC := flight-sql-jdbc-driver-$(JDBC_VERSION).jar
TPCH_VERSION := 1.2

STORES := .venv-stores
MINIO_VERSION := 2025.01.20.14.49.07
COMPOSE_VERSION := 5.5.1
AZURITE_VERSION := 3.35.0

FORMATS := .venv-formats

ICEBERG := .venv-iceberg
ICEBERG_VERSION := 1.10.0
ICEBERG_JARS := $(foreach name,spark-runtime-3.5_2.12 aws-bundle,$(SPARK)/jars/iceberg-$(name)-$(ICEBERG_VERSION).jar)

KAFKA := .venv-kafka
DEPENDENCY := org.apache.maven.plugins:maven-dependency-plugin:3.6.1

.PHONY: demo jdbc test test-cluster test-dbt test-dbt-all test-iceberg test-kafka test-lowest test-postgres postgresql test-stores test-processes test-large test-spark test-datasource test-languages test-sql test-sqlalchemy bench-tpch test-packaging simulate fuzz soak fixtures lint bench bench-peers clean

demo: $(VENV)/.product
	$(BIN)/hudi-flight demo

# The manifest names Arrow's jar, which Java then finds beside ours.
jdbc: $(JARS)/$(ARROW_JDBC)
	rm -rf dist/jdbc
	javac --release 11 -cp $< -d dist/jdbc/classes clients/java/jdbc/hudiflight/jdbc/*.java
	echo 'Class-Path: $(ARROW_JDBC)' > dist/jdbc/manifest
	jar --create --file dist/hudi-flight-jdbc.jar --manifest dist/jdbc/manifest \
		-C dist/jdbc/classes . -C clients/java/jdbc META-INF/services
	cp $< dist
	rm -r dist/jdbc

test: $(VENV)/.dev
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 8

test-large: $(VENV)/.dev
	$(BIN)/pytest -q -m large

test-spark: $(VENV)/.dev $(SPARK)/.pyspark $(HUDI_JARS)
	$(BIN)/pytest -q -m spark tests/spark

test-datasource: $(VENV)/.dev $(PYSPARK)/.installed
	PYTHONPATH=$(CURDIR)/$(PYSPARK) $(BIN)/pytest -q -m datasource tests/datasource

test-languages: $(VENV)/.dev
	$(BIN)/pytest -q -m languages tests/languages

test-sql: $(VENV)/.dev jdbc
	$(BIN)/pytest -q -m sql

test-sqlalchemy: $(VENV)/.dev
	$(BIN)/pytest -q -m sqlalchemy tests/sqlalchemy
	$(BIN)/pytest -q tests/sqlalchemy/suite

test-stores: $(VENV)/.dev $(STORES)/.minio $(STORES)/.azurite $(STORES)/.gcs $(STORES)/.compose
	$(BIN)/pytest -q -m stores

test-processes: $(VENV)/.dev $(STORES)/.minio
	$(BIN)/pytest -q -m processes

test-iceberg: $(VENV)/.dev $(ICEBERG)/.installed $(SPARK)/.pyspark $(ICEBERG_JARS) $(STORES)/.minio
	$(BIN)/pytest -q -m iceberg tests/iceberg

test-kafka: $(VENV)/.dev $(KAFKA)/.broker
	$(BIN)/pytest -q -m kafka

# KILLS=100 makes the runs with random kills longer, and SEED repeats one.
test-postgres: $(VENV)/.dev postgresql
	$(BIN)/pytest -q -m postgres tests/postgres

postgresql:
	@ls /usr/lib/postgresql/*/bin/pgbench >/dev/null 2>&1 || { \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes postgresql; }

# A few tests for each library, whatever their markers. With ALL=1, those of `make test` instead.
test-lowest: $(LOWEST)/.installed $(if $(ALL),,$(STORES)/.minio $(STORES)/.azurite $(STORES)/.gcs $(KAFKA)/.broker postgresql)
	$(LOWEST)/bin/pytest -q --numprocesses auto --maxprocesses 8 \
		$(if $(ALL),,--dist loadfile -m "" @tests/lowest/selection.txt)

test-cluster: $(VENV)/.cluster
	$(BIN)/pytest -q -m cluster tests/cluster

# dbt and its suite use much that is deprecated, and warnings would be errors.
test-dbt: $(VENV)/.dev $(DBT)/.installed
	PYTHONPATH=$(CURDIR)/$(DBT) $(BIN)/pytest -q -W ignore -m "dbt and not dbt_slow" tests/dbt

test-dbt-all: $(VENV)/.dev $(DBT)/.installed
	PYTHONPATH=$(CURDIR)/$(DBT) $(BIN)/pytest -q -W ignore -m dbt tests/dbt

fixtures: $(VENV)/.dev $(SPARK)/.pyspark $(HUDI_JARS) $(OLD_SPARK)/.installed
	$(BIN)/python -m tests.fixtures.make $(TABLES)
	$(if $(TABLES),,$(BIN)/python -m tests.fixtures.kryo.make)

# The order of a set decides the order of some requests, and a seed must repeat them.
simulate: $(VENV)/.dev
	PYTHONHASHSEED=0 $(BIN)/python -m tests.simulation $(if $(SEED),--seed $(SEED))

soak: $(VENV)/.dev
	$(BIN)/python -m tests.soak $(ARGS)

fuzz: $(VENV)/.fuzz
	$(BIN)/python -m tests.fuzz $(ARGS)

test-packaging: $(VENV)/.dev
	$(BIN)/pytest -q -m packaging

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench $(FORMATS)/.installed
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-peers: $(VENV)/.bench $(SPARK)/.pyspark $(firstword $(HUDI_JARS)) $(STORES)/.minio
	cargo build --release --manifest-path benchmarks/speed/workers/hudi_rs/Cargo.toml \
		--target-dir $(or $(CARGO_TARGET_DIR),.cache/cargo)

bench-tpch: $(VENV)/.dev $(JARS)/tpch-$(TPCH_VERSION).jar
	$(BIN)/python -m benchmarks.tpch

clean:
	rm -rf .venv* dist

$(VENV)/.product: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.product
	$(INSTALL) --editable '.[dev]'
	touch $@

$(VENV)/.fuzz: $(VENV)/.dev
	$(INSTALL) --editable '.[fuzz]'
	touch $@

$(VENV)/.cluster: $(VENV)/.dev
	$(INSTALL) --editable '.[cluster]'
	touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(INSTALL) --editable '.[bench]'
	touch $@

$(LOWEST)/.installed: pyproject.toml constraints.txt tests/lowest/pins.py
	$(PYTHON) -m venv $(LOWEST)
	$(PYTHON) tests/lowest/pins.py > $(LOWEST)/pins.txt
	$(LOWEST)/bin/pip install --quiet --disable-pip-version-check --no-compile \
		--requirement $(LOWEST)/pins.txt --editable .
	touch $@

# DuckLake's extension needs another DuckDB than the server does.
$(FORMATS)/.installed: benchmarks/speed/workers/formats.txt
	$(PYTHON) -m venv $(FORMATS)
	$(FORMATS)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	touch $@

$(ICEBERG)/.installed: tests/iceberg/requirements.txt
	$(PYTHON) -m venv $(ICEBERG)
	$(ICEBERG)/bin/pip install --quiet --disable-pip-version-check --no-compile --requirement $<
	touch $@

$(SPARK)/.pyspark:
	$(PYTHON) -m venv $(SPARK)
	$(SPARK)/bin/pip install --quiet --disable-pip-version-check pyspark==$(SPARK_VERSION)
	touch $@

$(OLD_SPARK)/.installed: | $(VENV)/.dev
	micromamba create --quiet --yes --prefix $(CURDIR)/$(OLD_SPARK)/java --channel conda-forge openjdk=8
	for version in $(OLD_SPARK_VERSIONS); do $(BIN)/pip install --quiet --disable-pip-version-check \
		--no-compile --upgrade --target $(OLD_SPARK)/pyspark-$$version pyspark==$$version || exit; done
	for jar in $(OLD_JARS); do mvn --quiet --batch-mode $(DEPENDENCY):copy \
		-Dartifact=$$jar -DoutputDirectory=$(OLD_SPARK)/jars || exit; done
	touch $@

# PySpark 4 alone, on top of the main environment. Python keeps no bytecode for a zip, so with that
# copy of the library in place, each of Spark's workers would compile it again.
$(PYSPARK)/.installed: constraints.txt | $(VENV)/.dev
	$(INSTALL) --upgrade --target $(PYSPARK) pyspark
	rm $(PYSPARK)/pyspark/python/lib/pyspark.zip
	touch $@

$(DBT)/.installed: tests/dbt/requirements.txt | $(VENV)/.dev
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile --no-deps --upgrade \
		--target $(DBT) --requirement $<
	touch $@

$(SPARK)/jars/$(HUDI_BUNDLE)-%.jar:
	mvn --quiet --batch-mode $(DEPENDENCY):copy \
		-Dartifact=org.apache.hudi:$(HUDI_BUNDLE):$* -DoutputDirectory=$(@D)

$(SPARK)/jars/iceberg-%-$(ICEBERG_VERSION).jar:
	mvn --quiet --batch-mode $(DEPENDENCY):copy \
		-Dartifact=org.apache.iceberg:iceberg-$*:$(ICEBERG_VERSION) -DoutputDirectory=$(@D)

$(JARS)/flight-sql-jdbc-driver-%.jar:
	mvn --quiet --batch-mode $(DEPENDENCY):copy \
		-Dartifact=org.apache.arrow:flight-sql-jdbc-driver:$* -DoutputDirectory=$(@D)

$(JARS)/tpch-%.jar:
	mvn --quiet --batch-mode $(DEPENDENCY):copy \
		-Dartifact=io.trino.tpch:tpch:$* -DoutputDirectory=$(@D)

$(KAFKA)/.broker: tests/kafka/pom.xml
	rm -rf $(KAFKA)
	mvn --quiet --batch-mode --file $< $(DEPENDENCY):copy-dependencies \
		-DoutputDirectory=$(CURDIR)/$(KAFKA)/lib
	touch $@

$(STORES)/.minio:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(STORES)/minio \
		--channel conda-forge minio-server=$(MINIO_VERSION)
	touch $@

$(STORES)/.compose:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(STORES)/compose \
		--channel conda-forge docker-compose=$(COMPOSE_VERSION)
	touch $@

$(STORES)/.azurite:
	npm install --silent --ignore-scripts --no-audit --no-fund --prefix $(STORES)/azurite \
		azurite@$(AZURITE_VERSION)
	touch $@

$(STORES)/.gcs: tests/stores/emulators.txt | $(VENV)/.dev
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --require-hashes --upgrade \
		--target $(STORES)/gcs --requirement $<
	touch $@
