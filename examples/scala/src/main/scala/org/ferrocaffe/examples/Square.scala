package org.ferrocaffe.examples

import org.ferrocaffe.{Layer, LayerBlobs}

/** A layer in Scala: squares each value. */
class Square extends Layer {
  override def forward(blobs: LayerBlobs): Unit =
    blobs.top(0).write(blobs.bottom(0).read().map(x => x * x))

  override def backward(blobs: LayerBlobs): Unit = if (blobs.bottomNeedsGradient(0)) {
    val pairs = blobs.bottom(0).read().zip(blobs.top(0).readGradient())
    blobs.bottom(0).writeGradient(pairs.map { case (x, gradient) => 2 * x * gradient })
  }
}

object Square {
  def register(): Unit = Layer.register("Square", _ => new Square)
}
