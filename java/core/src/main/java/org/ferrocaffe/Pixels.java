package org.ferrocaffe;

import java.awt.color.ColorSpace;
import java.awt.image.BufferedImage;
import java.nio.ByteBuffer;

/** Reads a {@link BufferedImage} as OpenCV would hold it: rows of interleaved 8-bit channels, blue first. */
final class Pixels {
    private Pixels() {}

    static Photo wrap(BufferedImage image) {
        byte[] pixels = new byte[Tensor.count(3, image.getHeight(), image.getWidth())];
        int[] row = new int[image.getWidth()];
        int next = 0;
        for (int y = 0; y < image.getHeight(); y++) {
            readRow(image, y, row);
            for (int rgb : row) {
                pixels[next++] = (byte) rgb;
                pixels[next++] = (byte) (rgb >> 8);
                pixels[next++] = (byte) (rgb >> 16);
            }
        }
        return Photo.of(ByteBuffer.wrap(pixels), image.getHeight(), row.length, 3 * row.length, ChannelOrder.BGR);
    }

    private static void readRow(BufferedImage image, int y, int[] row) {
        int bits = image.getColorModel().getComponentSize(0);
        if (image.getColorModel().getColorSpace().getType() != ColorSpace.TYPE_GRAY || bits != 8 && bits != 16) {
            image.getRGB(0, y, row.length, 1, row, 0, row.length);
            return;
        }
        // getRGB takes grey samples for linear light, and would brighten them.
        image.getRaster().getSamples(0, y, row.length, 1, 0, row);
        for (int x = 0; x < row.length; x++) {
            row[x] = (row[x] >> bits - 8) * 0x010101;
        }
    }
}
