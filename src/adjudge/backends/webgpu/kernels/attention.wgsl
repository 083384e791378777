// A workgroup takes a tile of one sequence's queries in one head, and keeps a running softmax over tiles of 32 keys.
// The staged batch names the keys that are in the tile's reach, and the others are never read.
// A thread has every 16th query. Of those it scores every 8th key, and then mixes every 8th quad of the values.

# include "buffers.wgsl"

# set quads = (out.run + 3) // 4
# set own_queries = range(mask.queries // 16)
# set own_quads = range((quads + 7) // 8)
# set by_position = mask.window is not none or mask.causal or "distances" in reads
const QUERIES = {{ mask.queries }}u;
const KEYS = 32u;
const QUADS = {{ quads }}u;
const PITCH = {{ 8 * own_quads | length + 1 }}u;  // odd, so that a column's quads lie in different banks
const SCALE = {{ scale }};
const HIDDEN = -1e30;  // WGSL lets a driver assume that nothing is infinite

var<workgroup> queries: array<vec4f, QUERIES * PITCH>;
var<workgroup> context: array<vec4f, KEYS * PITCH>;  // a tile's keys, and then its values
var<workgroup> peaks: array<f32, QUERIES * 9>;
var<workgroup> shares: array<vec4f, QUERIES * 9>;

// Of a token, or of four.
fn position(token: u32) -> i32 { return i32(staged({{ positions }}, token)); }
fn four(section: u32, tokens: vec4u) -> vec4i {
    let at = batch[section] + tokens;
    return vec4i(vec4u(batch[at.x], batch[at.y], batch[at.z], batch[at.w]));
}

# if "distances" in reads
// What relative positions add to the scores of a query for four keys. The rows of terms have a run for each head.
fn relative(row: u32, keys: vec4u, behind: vec4i, head: u32) -> vec4f {
    let distance = vec4u(clamp(behind, vec4i({{ -reach }}), vec4i({{ reach }})) + {{ reach }});
    var added = vec4f();
#   for i in range(4)
    let bucket{{ i }} = u32(distances_at(distance[{{ i }}], 0, 0));
#     if "query_terms" in reads
    added[{{ i }}] += SCALE * query_terms_at(row, head, bucket{{ i }});
#     endif
#     if "key_terms" in reads
    added[{{ i }}] += SCALE * key_terms_at(keys[{{ i }}], head, bucket{{ i }});
#     endif
#     if reads.distances.run > 1
    added[{{ i }}] += distances_at(distance[{{ i }}], 0, 1 + head);
#     endif
#   endfor
    return added;
}
# endif

// Past the end, the last key is read again. It is hidden, and belongs to the same sequence.
# macro fill(target, source, rows, first, end)
#   for i in range((rows * quads + 127) // 128)
        if thread + {{ 128 * i }} < {{ rows }} * QUADS {
            let row = (thread + {{ 128 * i }}) / QUADS;
            let quad = (thread + {{ 128 * i }}) % QUADS;
            {{ target }}[row * PITCH + quad] = {{ source }}(min({{ first }} + row, {{ end }} - 1), head, 4 * quad);
        }
#   endfor
# endmacro

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = group.y;
    let tile = 4 * (first_group() + group.x);
    let first_query = staged({{ tiles }}, tile);
    let end_query = staged({{ tiles }}, tile + 1);
    let end_key = staged({{ tiles }}, tile + 3);
    let across = thread % 8;
    let down = (thread / 8) % 16;

{{ fill("queries", "SCALE * query", mask.queries, "first_query", "end_query") }}
# for q in own_queries
    let line{{ q }} = down + {{ 16 * q }};
    let row{{ q }} = min(first_query + line{{ q }}, end_query - 1);
    let token{{ q }} = {{ "staged(%d, 3 * row%d)" % (selected, q) if selected else "row%d" % q }};
    let position{{ q }} = position(token{{ q }});
#   if groups
    let group{{ q }} = vec4i(i32(staged({{ groups }}, token{{ q }})));
#   endif
    var peak{{ q }}: f32 = HIDDEN;
    var total{{ q }} = vec4f();
#   for c in own_quads
    var mixed{{ q }}_{{ c }} = vec4f();
#   endfor
# endfor

    for (var first_key = staged({{ tiles }}, tile + 2); first_key < end_key; first_key += KEYS) {
{{ fill("context", "key", 32, "first_key", "end_key") }}
        workgroupBarrier();

# for q in own_queries
        var scores{{ q }} = vec4f();
# endfor
        for (var quad = 0u; quad < QUADS; quad++) {
            let at = across * PITCH + quad;
            let keys = mat4x4(context[at], context[at + 8 * PITCH], context[at + 16 * PITCH], context[at + 24 * PITCH]);
# for q in own_queries
            scores{{ q }} += queries[line{{ q }} * PITCH + quad] * keys;
# endfor
        }
        let own_keys = first_key + across + vec4u(0, 8, 16, 24);
# if by_position
        let key_positions = four({{ positions }}, min(own_keys, vec4u(end_key - 1)));
# endif
# if groups
        let key_groups = four({{ groups }}, min(own_keys, vec4u(end_key - 1)));
# endif
# for q in own_queries
        var visible{{ q }} = own_keys < vec4u(end_key);
#   if mask.window is not none
        visible{{ q }} &= abs(position{{ q }} - key_positions) <= vec4i({{ [mask.window, 2 ** 24] | min }});
#   endif
#   if mask.causal
        visible{{ q }} &= key_positions <= vec4i(position{{ q }});
#   endif
#   if groups
        visible{{ q }} &= (key_groups == group{{ q }}) | (key_groups == vec4i()) | (group{{ q }} == vec4i());
#   endif
#   if "distances" in reads
        scores{{ q }} += relative(row{{ q }}, min(own_keys, vec4u(end_key - 1)), position{{ q }} - key_positions, head);
#   endif
        let seen{{ q }} = select(vec4f(HIDDEN), scores{{ q }}, visible{{ q }});
        peaks[9 * line{{ q }} + across] = max(max(seen{{ q }}.x, seen{{ q }}.y), max(seen{{ q }}.z, seen{{ q }}.w));
# endfor
        workgroupBarrier();

{{ fill("context", "value", 32, "first_key", "end_key") }}
# for q in own_queries
        let before{{ q }} = peak{{ q }};
#   for i in range(8)
        peak{{ q }} = max(peak{{ q }}, peaks[9 * line{{ q }} + {{ i }}]);
#   endfor
        shares[9 * line{{ q }} + across] = select(vec4f(), exp(seen{{ q }} - peak{{ q }}), visible{{ q }});
        let decay{{ q }} = exp(before{{ q }} - peak{{ q }});
        total{{ q }} *= decay{{ q }};
#   for c in own_quads
        mixed{{ q }}_{{ c }} *= decay{{ q }};
#   endfor
# endfor
        workgroupBarrier();

        for (var i = 0u; i < 8; i++) {
# for q in own_queries
            let share{{ q }} = shares[9 * line{{ q }} + i];
            total{{ q }} += share{{ q }};
# endfor
# for c in own_quads
            {
                let at = i * PITCH + across + {{ 8 * c }};
                let values =
                    mat4x4(context[at], context[at + 8 * PITCH], context[at + 16 * PITCH], context[at + 24 * PITCH]);
#   for q in own_queries
                mixed{{ q }}_{{ c }} += values * share{{ q }};
#   endfor
            }
# endfor
        }
        workgroupBarrier();
    }

# for q in own_queries
    if first_query + line{{ q }} < end_query {
#   for c in own_quads
        store(row{{ q }}, head, 4 * (across + {{ 8 * c }}), mixed{{ q }}_{{ c }} / dot(total{{ q }}, vec4f(1)));
#   endfor
    }
# endfor
}
