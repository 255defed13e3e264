// The passes that make and rewrite a Dag, in the order in which they run.
#pragma once

#include "compiler/compiler.h"
#include "compiler/ir/dag.h"

namespace crossfuse {

// Writes the graph's sizes in the plan's symbols, and gives each input its strides. Later passes
// can then see which dims are 1, which tensors are empty and which accesses are contiguous. A
// contraction gets its canonical form, between views that order its dims and a cast that rounds it.
//
//   x = input f32[n, m]   with n = 1   =>   %0: f32[1, s0] = input 0 strides [0, 1]
//   matmul(a, b)   in bf16             =>   cast (contract %a (permute %b)) to bf16
Dag Specialize(const Graph& graph, const Specialization& specialization);

// Cuts a product down to the one slice of it that is used, and so too the products that feed it. A
// language model that wants only its last position's logits then runs its last layer on that row.
//
//   %2: f32[256, 64] = contract %x %w          %2: f32[1, 64] = slice %x starts [255, 0]
//   %3 = exp %2                           =>   %3: f32[1, 64] = contract %2 %w
//   %4 = slice %3 starts [255, 0]              %4 = exp %3
Dag PushSlices(const Dag& dag);

// Writes out each SoftmaxContract that the device's kernels cannot do as a stage.
//
//   softmax_contract %s %v   =>   %p = exp (sub %s (reduce max %s))
//                                 div (contract (cast %p) (permute %v)) (reduce sum %p)
Dag ExpandSoftmax(const Dag& dag, const PlanOptions& options);

// Turns what each ArgSort compares into integer keys, and decides who sorts them. A few first ranks
// become reductions, which share a section with a softmax before them. A device that has the stage
// gets the rest. On any other, sorted runs are merged by counting what goes before each element.
//
//   argsort descending %x   (count 2)   =>   %k = not (keys of %x)
//                                            %a = reduce argmin %k
//                                            cat %a (reduce argmin (select (eq iota %a) max %k))
Dag LowerSorts(const Dag& dag, const PlanOptions& options);

// Decides who computes each Contract. A large one goes to the device's library, which reads its
// operands where they lie if their strides allow. One that the device's kernels can do is left as
// it is. Any other is expanded to a sum of products, which every device can do:
//
//   cast (contract %a %b)   =>   library_matmul (alias %a) (alias %b)
//                           or   cast (reduce sum (mul (broadcast %a) (broadcast %b)))
Dag LowerContractions(const Dag& dag, const PlanOptions& options);

// Removes what computes nothing (views that change nothing, work on empty tensors, reductions of
// one element) and shares equal nodes, so that fusion sees the program's real shape. A long chain
// of slices, of pads or of cats becomes one node. Afterwards every output and every operand of a
// call is a buffer, and no other value is materialized. It uses no algebra on values, since little
// of that holds for NaN, infinities and signed zeros.
//
//   %1 = permute %0 dims [1, 0]            %1 = exp %0
//   %2 = permute %1 dims [1, 0]       =>   %2 = add %1 %1
//   output add (exp %2) (exp %0)           output materialize %2
Dag Simplify(const Dag& dag);

// The gradient of a table of biases sums the gradients of attention's scores over the batch and the
// layers, and scatters that. Where the scores are large, each layer's are scattered as they are
// computed instead, into several copies of the table, so that no sum of their size is stored.
//
//   scatter sum %t (reduce sum %scores dims [0]) %at
//     =>   add %t (reduce sum (scatter sum 0 %scores (iota dim 0) (broadcast %at)) dims [0])
Dag SplitScatters(const Dag& dag);

// A sum over a row that is zero but for one position is that one term, so it needs no sweep of the
// row. The gradient of every loss that picks a class has such a sum.
//
//   reduce sum (select (eq iota %position) %value 0)   =>   select (0 <= %position < size) %value 0
Dag FoldOneHotSums(const Dag& dag);

// Takes a reduction in two steps where a related one runs along some of its dims, as a loss does
// after a softmax. The first step can then join that one's section, and the second is small.
//
//   %m = reduce max %x dims [1]           %m = reduce max %x dims [1]
//   %t = reduce sum %y dims [0, 1]   =>   %t = reduce sum (reduce sum %y dims [1]) dims [0]
Dag SplitReductions(const Dag& dag);

// A convolution reads each element once for each tap of its window. So its input is padded, widened
// and computed beforehand, into a copy that the kernel then reads without guards. A stencil does
// too little with an element to pay for that. Its small weight is copied instead, channels last.
// For a device that multiplies pairs of bf16, such an input stays narrow and has its channels last.
//
//   contract (window (pad %x)) %w   =>   contract (window (materialize (cast (pad %x)))) (cast %w)
Dag StageWindows(const Dag& dag, const PlanOptions& options);

// Makes the scatters that lead from an input to its update write to that input, so that a cache
// gets its new rows and is never copied. They may work on strided views, and a scatter that only
// puts such a view back is dropped. Later readers load from the input, and calls are shown it. What
// is computed from old contents and needed after the next write is stored before that write.
//
//   %1 = slice %0 starts [1, 0]                  %1 = alias %0 offset 64
//   %2 = scatter %1 %rows %at dims [1]      =>   %2 = scatter %1 %rows %at into %0 offset 64
//   update %0 = scatter %0 %2 [1] dims [0]       update %0 = %2
Dag UpdateInPlace(const Dag& dag);

// Drops dead nodes and decides where values would live, so that nothing is stored twice. Users of
// a materialized value read that memory, a long concatenation and a scatter are built in place, and
// updates become stores into their inputs. Layouts gives every other value its strides.
//
//   %2 = cat %0 %1 dim 0            %2 = store %0 into %4
//   output materialize %2      =>   %3 = store %1 into %4 offset 64
//                                   %4 = allocation %2 %3
Dag AssignMemory(const Dag& dag);

}  // namespace crossfuse
