// The first kernel on a device.

KERNEL trial(OUT(result), float answer) {
  if (item_index() == 0) *START(result) = answer;
}
