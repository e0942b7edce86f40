package org.ferrocaffe.javacpp.internal;

import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import org.ferrocaffe.internal.Handle;
import org.ferrocaffe.internal.NativeBlob;
import org.ferrocaffe.internal.NativeNet;

/** The memory that callers have lent to a net, or to a blob that belongs to none. It lives as long as they do. */
public final class Loans implements Handle.Dependent {
    private final Map<NativeBlob, Mirror> mirrors = new HashMap<>();
    private final Map<Integer, Feed> feeds = new ConcurrentHashMap<>();

    private Loans() {}

    @Override
    public void close() {
        synchronized (this) {
            mirrors.values().forEach(Mirror::close);
        }
        feeds.values().forEach(Feed::close);
    }

    private static Handle holderOf(NativeBlob blob) {
        return blob.owner() == null ? blob : blob.owner();
    }

    public static Feed feed(LayerRef layer) {
        Loans loans = layer.net().attach(Loans.class, Loans::new);
        return loans.feeds.computeIfAbsent(layer.index(), unused -> new Feed(layer));
    }

    public static void lend(NativeBlob blob, Lender lender) {
        Loans loans = holderOf(blob).attach(Loans.class, Loans::new);
        synchronized (loans) {
            Mirror mirror = new Mirror(blob, lender);
            end(blob);
            loans.mirrors.put(blob, mirror);
        }
    }

    public static void end(NativeBlob blob) {
        Loans loans = holderOf(blob).attached(Loans.class);
        if (loans != null) {
            synchronized (loans) {
                Mirror ended = loans.mirrors.remove(blob);
                if (ended != null) {
                    ended.close();
                }
            }
        }
    }

    /** Brings a blob and the memory that it borrowed, if any, into agreement. Returns the blob. */
    public static NativeBlob settle(NativeBlob blob) {
        Loans loans = holderOf(blob).attached(Loans.class);
        if (loans != null) {
            synchronized (loans) {
                Mirror mirror = loans.mirrors.get(blob);
                if (mirror != null && !mirror.exchange()) {
                    end(blob);
                }
            }
        }
        return blob;
    }

    /** Settles a net's blobs, and fetches the samples of so many forward passes. Returns the net. */
    public static NativeNet settle(NativeNet net, long passes) {
        Loans loans = net.attached(Loans.class);
        if (loans != null) {
            synchronized (loans) {
                loans.mirrors.values().removeIf(mirror -> !mirror.exchange());
            }
            loans.feeds.values().forEach(feed -> feed.prepare(passes));
        }
        return net;
    }

    /** The blobs of a vector, settled. */
    public static NativeBlob[] settle(Elements vector) {
        NativeBlob[] blobs = vector.toArray(new NativeBlob[0]);
        for (NativeBlob blob : blobs) {
            settle(blob);
        }
        return blobs;
    }
}
