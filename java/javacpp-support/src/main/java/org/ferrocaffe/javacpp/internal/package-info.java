/** What the generated JavaCPP layouts run on. Not an API: it changes without notice. */
package org.ferrocaffe.javacpp.internal;
