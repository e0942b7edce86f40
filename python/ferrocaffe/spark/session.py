"""Tells a session where Ferrocaffe's JARs are."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pyspark import SparkContext
from pyspark.sql import SparkSession


def jars() -> list[str]:
    """The paths of the JARs in this package, as for `spark-submit --jars`."""
    folder = Path(__file__).parent / "jars"
    found = sorted(str(jar) for jar in folder.glob("*.jar"))
    if not found:
        raise FileNotFoundError(f"{folder} has no JARs: run './run dist' in Ferrocaffe's checkout, and then install it")
    return found


def configure(builder: SparkSession.Builder) -> SparkSession.Builder:
    """Adds the JARs to the builder's `spark.jars`. That takes effect only if the session starts the JVM."""
    given = [jar for jar in builder._options.get("spark.jars", "").split(",") if jar]
    own = [Path(jar).as_uri() for jar in jars()]
    return builder.config("spark.jars", ",".join(dict.fromkeys(given + own)))


def java_class(name: str) -> Any:
    """A class of `org.ferrocaffe.spark`."""
    context = SparkContext._active_spark_context
    if context is None:
        raise RuntimeError(f"{name} needs a running SparkSession, and not one of Spark Connect")
    found = getattr(context._jvm.org.ferrocaffe.spark, name)
    # Py4J takes a name that it does not know for a package.
    if type(found).__name__ == "JavaPackage":
        raise RuntimeError(
            "Spark was started without Ferrocaffe's JARs. Make the first session with ferrocaffe.spark.configure"
            "(SparkSession.builder), or give spark-submit --jars with the paths that ferrocaffe.spark.jars() returns"
        )
    return found
