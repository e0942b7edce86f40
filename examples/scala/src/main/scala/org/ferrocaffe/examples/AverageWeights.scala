package org.ferrocaffe.examples

import org.bytedeco.javacpp.caffe._

/** Trains a net on two workers and averages their weights, with the calls that Spark programs make through
  * the JavaCPP API. The net is a line, y = w x, so that the result can be checked by hand.
  */
object AverageWeights {

  /** Takes its batches from the caller, and so runs the passes and the update itself. */
  private class Worker(param: SolverParameter) extends FloatSGDSolver(param) {
    private val inputs = new FloatBlobVector(param.net_param.input_size.toLong)
    for (i <- 0 until param.net_param.input_size) {
      val shape = param.net_param.input_shape(i)
      inputs.put(i.toLong, new FloatBlob(Array.tabulate(shape.dim_size)(axis => shape.dim(axis).toInt)))
    }

    def train(x: Float, y: Float): Float = {
      inputs.get(0).mutable_cpu_data.put(0, x)
      inputs.get(1).mutable_cpu_data.put(0, y)
      net.ClearParamDiffs()
      val loss = net.ForwardBackward(inputs)
      super.ApplyUpdate()
      loss
    }

    def predict(x: Float): Float = {
      inputs.get(0).mutable_cpu_data.put(0, x)
      net.Forward(inputs)
      net.blob_by_name("line").cpu_data.get(0)
    }

    private def weightBlobs: Seq[FloatBlob] =
      (0L until net.layers.size).map(net.layers.get(_).blobs).flatMap(blobs => (0L until blobs.size).map(blobs.get(_)))

    def weights: Seq[Array[Float]] = weightBlobs.map { blob =>
      val values = new Array[Float]((0 until blob.num_axes).map(axis => blob.shape.get(axis.toLong)).product)
      blob.cpu_data.get(values, 0, values.length)
      values
    }

    def adopt(weights: Seq[Array[Float]]): Unit =
      for ((blob, values) <- weightBlobs.zip(weights)) blob.mutable_cpu_data.put(values, 0, values.length)
  }

  def main(args: Array[String]): Unit = {
    if (Caffe.FindDevice() >= 0) Caffe.set_mode(Caffe.GPU)
    val netParam = new NetParameter()
    ReadProtoFromTextFileOrDie("examples/models/line.prototxt", netParam)
    val solverParam = new SolverParameter()
    solverParam.set_base_lr(0.1f)
    solverParam.set_lr_policy("fixed")
    solverParam.set_allocated_net_param(netParam)

    // Both samples lie on y = 3 x.
    val workers = Seq(1f, 2f).map(x => (new Worker(solverParam), x))
    for (round <- 1 to 40) {
      val losses = workers.map { case (worker, x) => worker.train(x, 3 * x) }
      val mean = workers.map(_._1.weights).transpose.map(_.transpose.map(all => all.sum / all.size).toArray)
      workers.foreach(_._1.adopt(mean))
      println(s"round $round: losses ${losses.mkString(" ")} slope ${mean.head.head}")
    }
    println(s"f(10) = ${workers.head._1.predict(10)}")
  }
}
