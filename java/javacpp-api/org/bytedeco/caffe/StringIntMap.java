package org.bytedeco.caffe;

import java.util.Map;
import java.util.SortedMap;
import java.util.concurrent.ConcurrentSkipListMap;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.Pointer;
import org.ferrocaffe.internal.HostBuffer;
import org.ferrocaffe.javacpp.internal.ByteView;
import org.ferrocaffe.javacpp.internal.Place;
import org.ferrocaffe.javacpp.internal.Pointers;
import org.ferrocaffe.javacpp.internal.Proxy;

/** A {@code std::map} from strings to integers. */
public class StringIntMap extends Proxy {
    private static final class Target {
        private final SortedMap<String, Integer> entries = new ConcurrentSkipListMap<>();
    }

    public StringIntMap(Pointer p) {
        super(p, Target.class);
    }

    public StringIntMap() {
        this(proxyTo(new Target()));
    }

    SortedMap<String, Integer> entries() {
        return targetOf(this, Target.class).entries;
    }

    private Map.Entry<String, Integer> entryAt(long index) {
        HostBuffer.checkRange(index, 1, size());
        return entries().entrySet().stream().skip(index).findFirst().get();
    }

    public boolean empty() {
        return size() == 0;
    }

    public long size() {
        return entries().size();
    }

    /** As in C++, an unknown key is added with the value 0. */
    public int get(BytePointer key) {
        return entries().computeIfAbsent(Pointers.string(key), unused -> 0);
    }

    public StringIntMap put(BytePointer key, int value) {
        entries().put(Pointers.string(key), value);
        return this;
    }

    public StringIntMap put(StringIntMap other) {
        entries().keySet().retainAll(other.entries().keySet());
        entries().putAll(other.entries());
        return this;
    }

    public Iterator begin() {
        return new Iterator(Place.in(this, 0));
    }

    public Iterator end() {
        return new Iterator(Place.in(this, size()));
    }

    public void erase(Iterator position) {
        entries().remove(entryAt(Place.of(position).indexIn(this)).getKey());
    }

    /** An index among the sorted keys. */
    public static class Iterator extends Proxy {
        public Iterator(Pointer p) {
            super(p, Place.class);
        }

        public Iterator() {
            this(null);
        }

        private Map.Entry<String, Integer> entry() {
            return new StringIntMap(Place.of(this).container()).entryAt(Place.of(this).index());
        }

        public Iterator increment() {
            Place.of(this).increment();
            return this;
        }

        public boolean equals(Iterator other) {
            return Place.of(this).isSameAs(Place.of(other));
        }

        public BytePointer first() {
            return ByteView.of(entry().getKey());
        }

        public int second() {
            return entry().getValue();
        }
    }
}
