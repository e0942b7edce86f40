/** The binding to the native engine, shared by Ferrocaffe's own JARs. Not an API: it changes without notice. */
package org.ferrocaffe.internal;
