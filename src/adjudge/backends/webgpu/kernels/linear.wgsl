// activate(x weight' + bias) * (x gate' + gate_bias) + residual. If x and the result have runs, as heads do, each run
// meets its own rows of the weight.
//
// A workgroup takes a tile of rows and two panels of columns: the weight's and the gate's, or two of the weight's.
// A thread sums four neighbouring columns of each panel, for every 16th row. Slices of the operands pass through
// workgroup memory, and the next slice is fetched into registers while this one is multiplied.
// Every tile adds a result's terms in the same order, so a row's result does not depend on the size of its batch.
//
// In fp16, products and sums of 16 terms are 16-bit, which GPUs compute in pairs. Those sums are added in float32.

# if half
enable f16;
# endif
alias Quad = {{ "vec4<f16>" if half else "vec4f" }};

# include "buffers.wgsl"
# include "activate.wgsl"

# set gated = "gate" in reads
# set quads = tile.depth // 4
# set threads = 16 * tile.across
# set panel = 4 * tile.across
# set lines = threads // quads
# set own_rows = range(tile.rows // 16)
# set x_loads = range(tile.rows // lines)
# set panel_loads = range(panel // lines)
# set panels = ["weight", "gate" if gated else "weight"]
const ACROSS = {{ tile.across }}u;
const PANEL = {{ panel }}u;
const QUADS = {{ quads }}u;  // of one row, in a slice
const LINES = {{ lines }}u;  // the rows that all threads fetch with one load each
// The padding sends eight neighbouring threads' writes to different banks.
const X_PITCH = {{ tile.rows + 8 // quads }}u;
const PANEL_PITCH = {{ 2 * panel + 8 // quads }}u;

var<workgroup> x_slice: array<Quad, QUADS * X_PITCH>;
// A panel's column 4 i + j is at j * ACROSS + i, so that neighbouring threads read neighbouring quads.
var<workgroup> panel_slice: array<Quad, QUADS * PANEL_PITCH>;

# macro fetch(start)
#   for i in x_loads
        next_x{{ i }} = x(x_row{{ i }}, head, {{ start }} + 4 * quad);
#   endfor
#   for p in range(2)
#     for i in panel_loads
        next_panel{{ p }}_{{ i }} = {{ panels[p] }}(weight_row{{ p }}_{{ i }}, 0, {{ start }} + 4 * quad);
#     endfor
#   endfor
# endmacro

# macro multiply(q)
#   for r in own_rows
    let x{{ r }} = x_slice[{{ q }} * X_PITCH + {{ 16 * r }} + down];
#   endfor
#   for p in range(2)
    let at{{ p }} = {{ q }} * PANEL_PITCH + {{ p }} * PANEL + across;
    let w{{ p }} = transpose(mat4x4(
#     for j in range(4)
        panel_slice[at{{ p }} + {{ j }} * ACROSS],
#     endfor
    ));
#     for k in range(4)
#       for r in own_rows
#         set into = "%s%d_%d" % ("part" if half else "sum", r, p)
    {{ into }} = fma(Quad(x{{ r }}[{{ k }}]), w{{ p }}[{{ k }}], {{ into }});
#       endfor
#     endfor
#   endfor
# endmacro

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let rows = row_count();
    let first_row = (first_group() + group.x) * {{ tile.rows }};
    let head = group.y % {{ out.runs }};
    let first_column0 = group.y / {{ out.runs }} * {{ panel if gated else 2 * panel }};
    let first_column1 = first_column0 + {{ 0 if gated else panel }};
    // The last remainders change nothing. They show a driver the range, so that it can drop wgpu's bounds checks.
    let across = thread % ACROSS;
    let down = (thread / ACROSS) % 16;
    let quad = thread % QUADS;
    let line = (thread / QUADS) % LINES;

    // Past an edge, the last row is read again, and its results are dropped.
# for i in x_loads
    let x_row{{ i }} = min(first_row + line + {{ i }} * LINES, rows - 1);
    var next_x{{ i }}: vec4f;
# endfor
# for i in panel_loads
    let place{{ i }} = line + {{ i }} * LINES;
#   for p in range(2)
    let weight_row{{ p }}_{{ i }} = head * {{ out.run }} +
        min(first_column{{ p }} + 4 * (place{{ i }} % ACROSS) + place{{ i }} / ACROSS, {{ out.run - 1 }});
    var next_panel{{ p }}_{{ i }}: vec4f;
#   endfor
# endfor
# for r in own_rows
    var sum{{ r }}_0 = vec4f();
    var sum{{ r }}_1 = vec4f();
# endfor

{{ fetch(0) }}
    for (var start = 0u; start < {{ reads.x.run }}; start += 4 * QUADS) {
# for i in x_loads
        x_slice[quad * X_PITCH + line + {{ i }} * LINES] = Quad(next_x{{ i }});
# endfor
# for p in range(2)
#   for i in panel_loads
        panel_slice[quad * PANEL_PITCH + {{ p }} * PANEL + place{{ i }}] = Quad(next_panel{{ p }}_{{ i }});
#   endfor
# endfor
        workgroupBarrier();
{{ fetch("start + 4 * QUADS") }}

# for run in range(quads) | batch(4)
        {
#   for r in own_rows if half
            var part{{ r }}_0 = Quad();
            var part{{ r }}_1 = Quad();
#   endfor
#   if tile.unrolled
#     for q in run
            { {{ multiply(q) }} }
#     endfor
#   else
            for (var q = {{ run[0] }}u; q <= {{ run[-1] }}; q++) { {{ multiply("q") }} }
#   endif
#   for r in own_rows if half
            sum{{ r }}_0 += vec4f(part{{ r }}_0);
            sum{{ r }}_1 += vec4f(part{{ r }}_1);
#   endfor
        }
# endfor
        workgroupBarrier();
    }

# if tile.unrolled
#   for r in own_rows
    finish_row(first_row + {{ 16 * r }} + down, head, first_column0 + 4 * across, sum{{ r }}_0, sum{{ r }}_1);
#   endfor
# else
    var sums = array({% for r in own_rows %}sum{{ r }}_0, sum{{ r }}_1, {% endfor %});
    for (var r = 0u; r < {{ own_rows | length }}; r++) {
        finish_row(first_row + 16 * r + down, head, first_column0 + 4 * across, sums[2 * r], sums[2 * r + 1]);
    }
# endif
}

fn finish_row(row: u32, head: u32, column: u32, first: vec4f, second: vec4f) {
    if row >= row_count() { return; }
# if gated
    finish(row, head, column, first, second);
# else
    finish(row, head, column, first, vec4f(1));
    finish(row, head, column + PANEL, second, vec4f(1));
# endif
}

fn finish(row: u32, head: u32, column: u32, sum: vec4f, factor: vec4f) {
    var result = activate(sum {{ "+ bias(0, 0, column)" if "bias" in reads }});
    result *= factor {{ "+ gate_bias(0, 0, column)" if "gate_bias" in reads }};
    store(row, head, column, result {{ "+ residual(row, 0, column)" if "residual" in reads }});
}
