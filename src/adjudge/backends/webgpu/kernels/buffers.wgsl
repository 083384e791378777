// The kernels are Jinja templates, which fix their sizes and unroll their loops: a GPU keeps an array in registers
// only if every index is a constant, and the checks that wgpu adds to a loop keep drivers from unrolling it.
//
// This part declares a kernel's buffers. Each matrix that it reads becomes a function of that name, which gives four
// values of one run of a row, with zeros past the run's end. `store` writes four; those past it go to a row's padding
// or nowhere.

@group(0) @binding(1) var<storage, read> batch: array<u32>;

fn row_count() -> u32 { return batch[{{ kind }}]; }
fn first_group() -> u32 { return batch[{{ FIRST_GROUP }}]; }  // of a dispatch that is submitted in parts
fn staged(section: u32, index: u32) -> u32 { return batch[batch[section] + index]; }

# for name, matrix in reads.items()
#   set wide = matrix.format == "F32"
#   if matrix.aligned
@group(0) @binding({{ loop.index + 1 }}) var<storage, read> {{ name }}_data: array<{{ "vec4f" if wide else "vec2u" }}>;
#   else
@group(0) @binding({{ loop.index + 1 }}) var<storage, read> {{ name }}_data: array<f32>;
#   endif

fn {{ name }}(row: u32, run: u32, column: u32) -> vec4f {
    let at = row * {{ matrix.stride }} + {{ matrix.column }} + run * {{ matrix.run }};
    let columns = column + vec4u(0, 1, 2, 3);
#   if matrix.aligned
    // Loading without a branch lets a driver issue a thread's loads together.
    let stored = {{ name }}_data[(at + min(column, {{ (matrix.run - 1) // 4 * 4 }})) / 4];
#     if wide
    let values = stored;
#     elif matrix.format == "F16"
    let values = vec4f(unpack2x16float(stored.x), unpack2x16float(stored.y));
#     else
    let values = bitcast<vec4f>((stored.xxyy << vec4u(16, 0, 16, 0)) & vec4u(0xffff0000));
#     endif
#   else
    let i = at + min(columns, vec4u({{ matrix.run - 1 }}));
    let values = vec4f({{ name }}_data[i.x], {{ name }}_data[i.y], {{ name }}_data[i.z], {{ name }}_data[i.w]);
#   endif
    return select(vec4f(), values, {{ "columns" if matrix.run % 4 else "vec4u(column)" }} < vec4u({{ matrix.run }}));
}
#   if name in ("distances", "query_terms", "key_terms")

fn {{ name }}_at(row: u32, run: u32, column: u32) -> f32 {
    let at = row * {{ matrix.stride }} + {{ matrix.column }} + run * {{ matrix.run }} + column;
    return {{ name }}_data{{ "[at / 4][at % 4]" if matrix.aligned else "[at]" }};
}
#   endif
# endfor

@group(0) @binding(0) var<storage, read_write> out_data: array<{{ "vec4f" if out.aligned else "f32" }}>;

fn store(row: u32, run: u32, column: u32, values: vec4f) {
    let at = row * {{ out.stride }} + run * {{ out.run }} + column;
# if out.aligned
    if column < {{ out.run }} { out_data[at / 4] = values; }
# else
#   for i in range(4)
    if column + {{ i }} < {{ out.run }} { out_data[at + {{ i }}] = values[{{ i }}]; }
#   endfor
# endif
}
