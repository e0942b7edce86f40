"""`./run test clusters` runs these through PySparkTest, which fills the folder that is their argument."""

from __future__ import annotations

import os
import shutil
import sys
import typing
import unittest
from pathlib import Path

import tour
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder
from pyspark.sql import SparkSession

import ferrocaffe.spark
from ferrocaffe.spark import CaffeEstimator, CaffeModel
from ferrocaffe.spark.params import EstimatorArguments

FOLDER = Path(sys.argv[1])
SPARK = (
    ferrocaffe.spark.configure(SparkSession.builder.master("local[2]"))
    .config("spark.ui.enabled", "false")
    .config("spark.sql.shuffle.partitions", "2")
    .config("spark.driver.extraJavaOptions", "-XX:+UseSerialGC -XX:TieredStopAtLevel=1")
    .getOrCreate()
)
ROWS = SPARK.read.parquet(str(FOLDER / "rows")).orderBy("id")


def line() -> CaffeEstimator:
    return CaffeEstimator(solver=str(FOLDER / "solver.prototxt"), numWorkers=1, shuffle=False, device="cpu")


class Example(unittest.TestCase):
    def test_a_detector_finds_the_codes_in_a_folder(self) -> None:
        model = Path(os.environ.get("FERROCAFFE_SHARED", "../shared"), "pretrained/wechat_qr_detect")
        if not model.is_dir() and os.environ.get("CI") != "true":
            self.skipTest(f"there is no {model}")
        photos = FOLDER / "photos"
        photos.mkdir()
        shutil.copy("tests/data/photos/codes.jpg", photos)
        (photos / "notes.jpg").write_text("not a photo")
        found = tour.detect(SPARK, str(model / "deploy.prototxt"), str(model / "weights.caffemodel"), str(photos)).collect()
        opencv = next(row for row in Path("tests/data/photos/opencv.txt").read_text().splitlines() if row.startswith("codes "))
        numbers = [float(word) for word in opencv.split()[1:]]
        self.assertEqual(len(found), len(numbers) // 7)
        for index, box in enumerate(found):
            own = [box["index"], box.score, box.left / 880, box.top / 540, box.right / 880, box.bottom / 540]
            for place, value in enumerate(own):
                self.assertAlmostEqual(value, numbers[7 * index + 1 + place], delta=1e-3)

    def test_cross_validation_tells_learning_rates_apart(self) -> None:
        slow, fast = tour.tune(SPARK, str(FOLDER / "lenet.caffemodel"), str(FOLDER / "stripes")).collect()
        self.assertLess(slow.accuracy, 0.6)
        self.assertGreater(fast.accuracy, 0.9)

    def test_a_pipeline_from_the_jvm_gives_its_results(self) -> None:
        scored = tour.load(SPARK, str(FOLDER / "from-jvm"), str(FOLDER / "rows"))
        self.assertEqual(scored.filter("abs(prediction - expected) < 1e-5").count(), 24)


class Stages(unittest.TestCase):
    def test_every_parameter_of_java_is_an_argument_with_its_default(self) -> None:
        estimator = CaffeEstimator()
        names = {param.name() for param in estimator._java_obj.params()}
        self.assertEqual(names, {param.name for param in estimator.params})
        self.assertEqual(names, set(typing.get_type_hints(EstimatorArguments)))
        self.assertEqual((estimator.getSyncInterval(), estimator.getMean()), (50, [0.0]))
        self.assertIn("average, allreduce", estimator.explainParam("mode"))
        self.assertEqual(estimator.setMean([1, 2, 3]).setInputCol("x", "y").getInputCols(), ["x=y"])
        self.assertEqual(estimator.getMean(), [1.0, 2.0, 3.0])
        with self.assertRaisesRegex(Exception, "mode"):
            line().setMode("fast").fit(ROWS)
        with self.assertRaisesRegex(AttributeError, "maxIters"):
            CaffeEstimator(maxIters=1)  # type: ignore[call-arg]

    def test_pipelines_are_saved_for_the_jvm(self) -> None:
        Pipeline(stages=[line().setMomentum(0.25)]).save(str(FOLDER / "unfitted"))
        self.assertEqual(Pipeline.load(str(FOLDER / "unfitted")).getStages()[0].getMomentum(), 0.25)
        Pipeline(stages=[line()]).fit(ROWS).save(str(FOLDER / "from-python"))
        model = PipelineModel.load(str(FOLDER / "from-python")).stages[0]
        self.assertEqual([row.iteration for row in model.history().collect()], [5])

    def test_a_tuned_model_is_saved_and_becomes_a_function(self) -> None:
        estimator = line()
        grid = ParamGridBuilder().addGrid(estimator.maxIter, [1, 40]).build()
        validator = CrossValidator(estimator=estimator, estimatorParamMaps=grid, evaluator=RegressionEvaluator(), numFolds=2)
        validator.fit(ROWS).save(str(FOLDER / "tuned"))
        CrossValidatorModel.load(str(FOLDER / "tuned")).bestModel.save(str(FOLDER / "best"))
        best = CaffeModel.load(str(FOLDER / "best"))
        self.assertEqual(best.history().first().iteration, 40)
        again = CaffeModel.fromBytes((FOLDER / "best/data/net.prototxt").read_bytes(), best.weightsAsBytes(), outputType="array")
        again.registerFunction(SPARK, "line")
        self.assertEqual(best.transform(ROWS).filter("prediction = line(x)[0]").count(), 24)

    def test_a_released_model_loads(self) -> None:
        rows = SPARK.range(64).selectExpr("id", "array(float(id % 8 / 4), float(id % 3)) as x")
        scored = PipelineModel.load("tests/data/released/9d0a016/spark-pipeline").transform(rows)
        expected = float(Path("tests/data/released/9d0a016/expected").read_text().split("SUM=")[1])
        self.assertAlmostEqual(scored.selectExpr("sum(double(fc[0]) * id)").first()[0], expected, delta=1e-3)


if __name__ == "__main__":
    print("PySpark", SPARK.version)
    unittest.main(argv=sys.argv[:1])
