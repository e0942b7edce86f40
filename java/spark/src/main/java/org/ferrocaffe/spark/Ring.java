package org.ferrocaffe.spark;

import java.io.EOFException;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.InetSocketAddress;
import java.net.SocketTimeoutException;
import java.net.StandardSocketOptions;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;
import java.nio.charset.StandardCharsets;
import java.util.UUID;
import java.util.concurrent.TimeUnit;
import org.ferrocaffe.internal.ClusterOps;

/**
 * The all-reduce of workers without GPUs. Each sends to the next and receives from the one before, and so moves less
 * than twice the gradients, however many there are.
 */
final class Ring implements ClusterOps.Averager, AutoCloseable {
    private static final long LOOK_MILLIS = 100;

    private final String host;
    private final int seconds;
    private final Runnable checkNotKilled;
    /** Only who has it from the offer may send to this worker. */
    private final String secret = UUID.randomUUID().toString();
    private ServerSocketChannel door;
    private Selector selector;
    private SocketChannel next;
    private SocketChannel previous;
    private int rank;
    private int size;
    private ByteBuffer received = ByteBuffer.allocate(0);

    static final class LostNeighbour extends UncheckedIOException {
        private static final long serialVersionUID = 1;

        LostNeighbour(int rank, IOException cause) {
            super("worker " + rank + " has lost a neighbour in allreduce: " + cause, cause);
        }
    }

    /** No wait is longer than the seconds, and each calls the check often. */
    Ring(String host, int seconds, Runnable checkNotKilled) {
        this.host = host;
        this.seconds = seconds;
        this.checkNotKilled = checkNotKilled;
    }

    /** Starts to listen, and returns what the others must know. */
    String offer() {
        try {
            selector = Selector.open();
            door = ServerSocketChannel.open().bind(new InetSocketAddress(host, 0));
            return host + " " + door.socket().getLocalPort() + " " + secret;
        } catch (IOException e) {
            throw new UncheckedIOException("a worker cannot listen on " + host + ": " + e, e);
        }
    }

    /** The offers are by rank. */
    void connect(int own, String[] offers) {
        rank = own;
        size = offers.length;
        String[] offer = offers[(rank + 1) % size].split(" ");
        try {
            next = SocketChannel.open();
            next.setOption(StandardSocketOptions.TCP_NODELAY, true).configureBlocking(false);
            next.register(selector, SelectionKey.OP_CONNECT);
            next.connect(new InetSocketAddress(offer[0], Integer.parseInt(offer[1])));
            for (long since = System.nanoTime(); !next.finishConnect();) {
                pause(since);
            }
            exchange(ascii(offer[2]), ByteBuffer.allocate(0));
            admit();
        } catch (IOException e) {
            throw new LostNeighbour(rank, e);
        }
    }

    private static ByteBuffer ascii(String text) {
        return ByteBuffer.wrap(text.getBytes(StandardCharsets.US_ASCII));
    }

    /** Others, such as a scanner of ports, may call first. */
    private void admit() throws IOException {
        door.configureBlocking(false).register(selector, SelectionKey.OP_ACCEPT);
        for (long since = System.nanoTime(); previous == null;) {
            pause(since);
            for (SocketChannel caller = door.accept(); caller != null; caller = door.accept()) {
                caller.configureBlocking(false)
                    .register(selector, SelectionKey.OP_READ, ByteBuffer.allocate(secret.length()));
            }
            for (SelectionKey key : selector.keys()) {
                if (key.isValid() && key.attachment() != null && previous == null) {
                    hear((SocketChannel) key.channel(), (ByteBuffer) key.attachment());
                }
            }
        }
        for (SelectionKey key : selector.keys()) {
            if (key.channel() != next && key.channel() != previous) {
                key.channel().close();
            }
        }
    }

    private void hear(SocketChannel caller, ByteBuffer heard) throws IOException {
        boolean isStranger;
        try {
            isStranger = caller.read(heard) < 0
                || !heard.hasRemaining() && !ByteBuffer.wrap(heard.array()).equals(ascii(secret));
        } catch (IOException e) {
            isStranger = true;
        }
        if (isStranger) {
            caller.close();
        } else if (!heard.hasRemaining()) {
            previous = caller;
        }
    }

    /** Each worker sums one segment, and all copy that sum, so that their weights stay equal to the last bit. */
    @Override
    public void average(ByteBuffer values) {
        try {
            for (int step = 0; step < size - 1; step++) {
                ByteBuffer own = segment(values, rank - step - 1);
                if (received.capacity() < own.remaining()) {
                    received = ByteBuffer.allocateDirect(own.remaining()).order(ByteOrder.nativeOrder());
                }
                received.clear().limit(own.remaining());
                exchange(segment(values, rank - step), received);
                received.rewind();
                add(own.asFloatBuffer(), received.asFloatBuffer(), step == size - 2 ? 1f / size : 1);
            }
            for (int step = 0; step < size - 1; step++) {
                exchange(segment(values, rank + 1 - step), segment(values, rank - step));
            }
        } catch (IOException e) {
            throw new LostNeighbour(rank, e);
        }
    }

    private static void add(FloatBuffer sums, FloatBuffer terms, float factor) {
        for (int index = 0; index < sums.limit(); index++) {
            sums.put(index, (sums.get(index) + terms.get(index)) * factor);
        }
    }

    private ByteBuffer segment(ByteBuffer values, int number) {
        long floats = values.remaining() / Float.BYTES;
        int index = Math.floorMod(number, size);
        ByteBuffer part = values.slice();
        part.position((int) (floats * index / size) * Float.BYTES);
        part.limit((int) (floats * (index + 1) / size) * Float.BYTES);
        return part.slice().order(ByteOrder.nativeOrder());
    }

    private void exchange(ByteBuffer out, ByteBuffer in) throws IOException {
        for (long since = System.nanoTime(); out.hasRemaining() || in.hasRemaining();) {
            int written = out.hasRemaining() ? next.write(out) : 0;
            int read = in.hasRemaining() ? previous.read(in) : 0;
            if (read < 0) {
                throw new EOFException("it has left");
            }
            if (written + read > 0) {
                since = System.nanoTime();
            } else {
                next.keyFor(selector).interestOps(out.hasRemaining() ? SelectionKey.OP_WRITE : 0);
                if (previous != null) {
                    previous.keyFor(selector).interestOps(in.hasRemaining() ? SelectionKey.OP_READ : 0);
                }
                pause(since);
            }
        }
    }

    private void pause(long since) throws IOException {
        checkNotKilled.run();
        if (System.nanoTime() - since > TimeUnit.SECONDS.toNanos(seconds)) {
            throw new SocketTimeoutException("it has been silent for the timeout of " + seconds + " s");
        }
        selector.select(LOOK_MILLIS);
        selector.selectedKeys().clear();
    }

    @Override
    public void close() {
        if (selector == null) {
            return;
        }
        try (Selector open = selector) {
            for (SelectionKey key : open.keys()) {
                key.channel().close();
            }
            if (door != null) {
                door.close();
            }
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
    }
}
