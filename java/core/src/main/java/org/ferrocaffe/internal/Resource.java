package org.ferrocaffe.internal;

/** An engine object without methods of its own. The handle table checks its type on every use. */
public final class Resource extends Handle {
    Resource(long id) {
        super(id, null);
    }
}
