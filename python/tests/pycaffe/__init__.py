"""The tests of `import caffe`. scripts/python.sh runs them."""
