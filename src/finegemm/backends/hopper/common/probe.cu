// Never launched. The driver needs some kernel to say how many clusters the device holds at once.
extern "C" __global__ void probe() {}
