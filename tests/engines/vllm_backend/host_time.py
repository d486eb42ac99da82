"""Times a decode step's layer on the host: through vLLM's backend, and as the two calls that the backend makes."""

import torch
from layers import KV_HEADS, Buffers, attention, building, make_builder, new_cache, projections

import attnmux
from attnmux.cli._bench.clocks import HostClock, median_seconds

REQUESTS, KEYS, CALLS, ROUNDS = 4, 100, 100, 31


@torch.inference_mode()
def main():
    device = torch.device("cuda")
    with building(device) as config:
        layer = attention(config)
    batch = Buffers(device).fill([(request, range(KEYS - 1, KEYS)) for request in range(REQUESTS)], REQUESTS, REQUESTS)
    step, cache = make_builder(config, layer, device).build(0, batch), new_cache(layer, device, KV_HEADS, 128).zero_()
    query, key, value = (each[:REQUESTS] for each in projections(device))
    impl, output, (keys, values) = layer.impl, query.new_empty(query.shape), cache.transpose(1, 2).chunk(2, -1)
    slots, table, lengths, offsets = step.slot_mapping, step.block_table, step.seq_lens, step.query_start_loc

    def backend():
        impl.do_kv_cache_update(layer, key, value, cache, slots)
        impl.forward(layer, query, key, value, cache, step, output)

    def direct():
        attnmux.write_kv(key, value, keys, values, slots)
        attnmux.paged_attention(
            query, keys, values, table, lengths, cu_seqlens_q=offsets, max_seqlen_q=1, scale=0.2, out=output
        )

    seconds = median_seconds({"backend": backend, "direct": direct}, HostClock(device, CALLS), ROUNDS)
    seconds["added"] = seconds["backend"] - seconds["direct"]
    print(", ".join(f"{name} {1e6 * each:.1f} µs" for name, each in seconds.items()))


if __name__ == "__main__":
    main()
