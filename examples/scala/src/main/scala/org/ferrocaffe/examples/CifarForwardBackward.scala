package org.ferrocaffe.examples

import org.bytedeco.javacpp.caffe._
import org.ferrocaffe.FerrocaffeException
import org.ferrocaffe.javacpp.Placement
import scala.collection.mutable.ArrayBuffer
import scala.util.{Random, Try}

/** Times `ForwardBackward` of cifar10_quick through the JavaCPP API. Run it from the folder that holds `examples/`.
  *
  * The argument says when the GPU is chosen: `before` the net is built, `after` it, on another `thread`, or never
  * (`cpu`).
  */
object CifarForwardBackward {
  private val Choices = Seq("before", "after", "thread", "cpu")
  private val Classes = 10
  private val DistinctBatches = 4
  private val SecondsPerTiming = 1.5

  def main(args: Array[String]): Unit = args match {
    case Array(when) if Choices.contains(when) =>
      try run(when)
      catch {
        case e: FerrocaffeException =>
          System.err.println(e)
          sys.exit(1)
      }
    case _ =>
      System.err.println("usage: CifarForwardBackward " + Choices.mkString("|"))
      sys.exit(2)
  }

  private def run(when: String): Unit = {
    val netParam = new NetParameter()
    ReadProtoFromTextFileOrDie("examples/models/cifar10_quick.prototxt", netParam)

    if (when == "before") Caffe.set_mode(Caffe.GPU)
    val net = new FloatNet(netParam)
    if (when == "thread") onAnotherThread(Caffe.set_mode(Caffe.GPU))

    val inputs = new FloatBlobVector(netParam.input_size.toLong)
    for (i <- 0 until netParam.input_size) {
      val shape = netParam.input_shape(i)
      inputs.put(i.toLong, new FloatBlob(Array.tabulate(shape.dim_size)(j => shape.dim(j).toInt)))
    }
    val (data, label) = (inputs.get(0), inputs.get(1))

    val random = new Random(1)
    val batches = Vector.fill(DistinctBatches)(
      (Array.fill(data.count)(random.nextGaussian().toFloat), Array.fill(label.count)(random.nextInt(Classes).toFloat))
    )
    def fill(): Unit = {
      val (images, labels) = batches(random.nextInt(DistinctBatches))
      data.mutable_cpu_data().put(images, 0, images.length)
      label.mutable_cpu_data().put(labels, 0, labels.length)
    }

    var loss = 0f
    def call(bottom: FloatBlobVector): Unit = {
      if (when == "after") Caffe.set_mode(Caffe.GPU)
      loss = net.ForwardBackward(bottom)
    }

    val (fillMs, freshMs) = medianMs(fill(), call(inputs))
    // An empty vector copies nothing, so the net's inputs stay where they are.
    val nothing = new FloatBlobVector()
    val (_, residentMs) = medianMs((), call(nothing))

    val device = Placement.device(net)
    println(s"mode: $when; ran on ${device.describe()}, in ${Placement.precision(net)}; loss $loss")
    println(f"  fresh batch, upload included $freshMs%8.3f ms a call")
    println(f"  resident inputs              $residentMs%8.3f ms a call")
    println(f"  filling the host buffer      $fillMs%8.3f ms, apart from the call")
  }

  /** Repeats both actions in turn and returns the median time of each. The first round only warms up. */
  private def medianMs(prepare: => Unit, action: => Unit): (Double, Double) = {
    def round(): (Double, Double) = {
      val (preparations, actions) = (ArrayBuffer[Double](), ArrayBuffer[Double]())
      val end = System.nanoTime() + (SecondsPerTiming * 1e9).toLong
      while (actions.size < 5 || System.nanoTime() < end) {
        preparations += elapsedMs(prepare)
        actions += elapsedMs(action)
      }
      (median(preparations), median(actions))
    }
    round()
    round()
  }

  private def elapsedMs(action: => Unit): Double = {
    val start = System.nanoTime()
    action
    (System.nanoTime() - start) / 1e6
  }

  private def median(values: ArrayBuffer[Double]): Double = values.sorted.apply(values.size / 2)

  private def onAnotherThread(action: => Unit): Unit = {
    var outcome = Try(())
    val thread = new Thread(() => outcome = Try(action))
    thread.start()
    thread.join()
    outcome.get
  }
}
