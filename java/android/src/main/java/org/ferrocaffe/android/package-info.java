/** Android's input for {@code org.ferrocaffe}: {@link Bitmaps}, and models and labels in an app's {@link Assets}. */
package org.ferrocaffe.android;
