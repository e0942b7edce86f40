/**
 * Ferrocaffe on Apache Spark: {@link org.ferrocaffe.spark.CaffeModel} scores a DataFrame,
 * {@link org.ferrocaffe.spark.CaffeEstimator} trains on one, and {@link org.ferrocaffe.spark.Lmdb} reads one.
 *
 * <p>One JAR serves Spark 3.5 on Scala 2.12 and Spark 4 on Scala 2.13, so this package calls only what both have under
 * the same signature, and the rest through {@code Catalyst}.
 */
package org.ferrocaffe.spark;
