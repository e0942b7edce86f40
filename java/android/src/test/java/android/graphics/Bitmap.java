package android.graphics;

/** Stands in for Android's class, with its refusals. */
public final class Bitmap {
    /** Those of API 26 that matter here. */
    public enum Config { ALPHA_8, RGB_565, ARGB_8888, RGBA_F16, HARDWARE }

    private final int[] colours;
    private final int width;
    private final int height;
    private final Config config;
    private boolean recycled;

    private Bitmap(int[] colours, int width, int height, Config config) {
        this.colours = colours.clone();
        this.width = width;
        this.height = height;
        this.config = config;
    }

    /** Takes rows of packed ARGB. */
    public static Bitmap createBitmap(int[] colours, int width, int height, Config config) {
        return new Bitmap(colours, width, height, config);
    }

    public int getWidth() {
        return width;
    }

    public int getHeight() {
        return height;
    }

    public Config getConfig() {
        return config;
    }

    public boolean isRecycled() {
        return recycled;
    }

    public void recycle() {
        recycled = true;
    }

    public Bitmap copy(Config newConfig, boolean mutable) {
        return new Bitmap(colours, width, height, newConfig);
    }

    public void getPixels(int[] pixels, int offset, int stride, int x, int y, int columns, int rows) {
        if (recycled || config == Config.HARDWARE) {
            throw new IllegalStateException("the pixels cannot be read");
        }
        if (x + columns > width || y + rows > height || stride < columns) {
            throw new IllegalArgumentException("the rectangle does not fit");
        }
        for (int row = 0; row < rows; row++) {
            System.arraycopy(colours, (y + row) * width + x, pixels, offset + row * stride, columns);
        }
    }
}
