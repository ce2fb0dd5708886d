"""Making, reshaping and indexing tensors."""

from tapeflow.ops.creation import constant, eye, fill, identity, identity_n, linspace, meshgrid, one_hot, ones, ones_like, range, sequence_mask, stop_gradient, zeros, zeros_like
from tapeflow.ops.indexing import gather
from tapeflow.ops.masks import boolean_mask, dynamic_partition, dynamic_stitch, unravel_index, where
from tapeflow.ops.rearrange import pad, repeat, reverse, reverse_sequence, roll, tile
from tapeflow.ops.scatter import gather_nd, scatter_nd, tensor_scatter_nd_add, tensor_scatter_nd_max, tensor_scatter_nd_min, tensor_scatter_nd_sub, tensor_scatter_nd_update
from tapeflow.ops.shapes import broadcast_dynamic_shape, broadcast_static_shape, broadcast_to, concat, ensure_shape, expand_dims, rank, reshape, shape, size, split, squeeze, stack, transpose, unstack
from tapeflow.ops.slicing import slice, strided_slice
from tapeflow.ops.sorting import argsort, histogram_fixed_width, searchsorted, sort, unique, unique_with_counts
from tapeflow.ops.static import get_static_value, is_tensor

__all__ = ["argsort","boolean_mask","broadcast_dynamic_shape","broadcast_static_shape","broadcast_to","concat","constant","dynamic_partition","dynamic_stitch","ensure_shape","expand_dims","eye","fill","gather","gather_nd","get_static_value","histogram_fixed_width","identity","identity_n","is_tensor","linspace","meshgrid","one_hot","ones","ones_like","pad","range","rank","repeat","reshape","reverse","reverse_sequence","roll","scatter_nd","searchsorted","sequence_mask","shape","size","slice","sort","split","squeeze","stack","stop_gradient","strided_slice","tensor_scatter_nd_add","tensor_scatter_nd_max","tensor_scatter_nd_min","tensor_scatter_nd_sub","tensor_scatter_nd_update","tile","transpose","unique","unique_with_counts","unravel_index","unstack","where","zeros","zeros_like",]
