package org.ferrocaffe.javacpp.internal;

import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.function.IntConsumer;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerPointer;
import org.ferrocaffe.internal.HostBuffer;
import org.ferrocaffe.internal.LayerHook;
import org.ferrocaffe.internal.NativeNet;
import org.ferrocaffe.internal.NetOps;

/** The callbacks of a net, for all its proxies and for a solver's passes. They live as long as the net. */
public final class NetCallbacks implements LayerHook {
    private final NativeNet net;
    private final List<Entry> entries = new CopyOnWriteArrayList<>();

    private static final class Entry {
        final int point;
        final Pointer callback;
        final IntConsumer run;

        Entry(int point, Pointer callback, IntConsumer run) {
            this.point = point;
            this.callback = callback;
            this.run = run;
        }
    }

    private NetCallbacks(NativeNet net) {
        this.net = net;
    }

    public static NetCallbacks of(NativeNet net) {
        return net.attach(NetCallbacks.class, () -> new NetCallbacks(net));
    }

    public void add(int point, Pointer callback, IntConsumer run) {
        entries.add(new Entry(point, callback, run));
        NetOps.get().setLayerHook(net, this);
    }

    /** Takes over the callbacks of a net that this one replaces. */
    public void inherit(NetCallbacks old) {
        old.entries.forEach(entry -> add(entry.point, entry.callback, entry.run));
    }

    public PointerPointer<Pointer> at(int point) {
        List<Pointer> callbacks = new ArrayList<>();
        entries.stream().filter(entry -> entry.point == point).forEach(entry -> callbacks.add(entry.callback));
        return new Listing(callbacks);
    }

    @Override
    public void reach(int point, int layer) {
        for (Entry entry : entries) {
            if (entry.point == point) {
                entry.run.accept(layer);
                // The next layer must see what the callback wrote to lent memory.
                Loans.settle(net, 0);
            }
        }
    }

    /** A copy to read. It has no memory, so its address stays 0. */
    private static final class Listing extends PointerPointer<Pointer> {
        private final List<Pointer> items;

        Listing(List<Pointer> items) {
            this.items = items;
            limit = items.size();
            capacity = limit;
        }

        @Override
        public Pointer get(long i) {
            HostBuffer.checkRange(position + i, 1, items.size());
            return items.get((int) (position + i));
        }

        @Override
        public Pointer get(Class<Pointer> type, long i) {
            return get(i);
        }
    }
}
