"""Every public name, and the module that defines it.

Each namespace maps modules, relative to `tapeflow`, to the names that it takes from them.
"new=old" exports `old` under the name `new`. A name here is a promise: it stays in later releases.
After a change, `make stubs` writes the `.pyi` files through which editors see these names.
"""

Table = dict[str, dict[str, str]]

newaxis = None
VERSION = "0.1.0"

EXPORTS: Table = {
    "tapeflow": {
        "_src.dispatch.convert": "convert_to_tensor",
        "_src.dispatch.registered": "register_tensor_conversion_function",
        "_src.dispatch.scopes": "executing_eagerly init_scope inside_function",
        "_src.exports.table": "newaxis",
        "_src.graph_mode.graph": "Graph=OperationGraph",
        "_src.graph_mode.operation": "Operation",
        "_src.graph_mode.ops": "control_dependencies group no_op",
        "_src.ir.composites": "type_spec_from_value",
        "_src.ir.dtypes": """
            DType as_dtype bfloat16 bool complex64 complex128 float16 float32 float64 int8 int16
            int32 int64 string uint8 uint16 uint32 uint64 half=float16 double=float64
        """,
        "_src.ir.indexed_slices": "IndexedSlices",
        "_src.ir.names": "name_scope",
        "_src.ir.shapes": "TensorShape TensorSpec",
        "_src.ir.specs": "TypeSpec",
        "_src.ir.types": "Tensor",
        "_src.ops.array.creation": """
            constant eye fill identity identity_n linspace meshgrid one_hot ones ones_like range
            sequence_mask stop_gradient zeros zeros_like
        """,
        "_src.ops.array.indexing": "gather",
        "_src.ops.array.masks": "boolean_mask dynamic_partition dynamic_stitch unravel_index where",
        "_src.ops.array.rearrange": "pad repeat reverse reverse_sequence roll tile",
        "_src.ops.array.scatter": """
            gather_nd scatter_nd tensor_scatter_nd_add tensor_scatter_nd_max tensor_scatter_nd_min
            tensor_scatter_nd_sub tensor_scatter_nd_update
        """,
        "_src.ops.array.shapes": """
            broadcast_dynamic_shape broadcast_static_shape broadcast_to concat ensure_shape
            expand_dims rank reshape shape shape_n size split squeeze stack transpose unstack
        """,
        "_src.ops.array.slicing": "slice strided_slice",
        "_src.ops.array.sorting": """
            argsort histogram_fixed_width searchsorted sort unique unique_with_counts
        """,
        "_src.ops.array.static": "get_static_value is_tensor",
        "_src.ops.control_flow.branches": "case cond switch_case",
        "_src.ops.control_flow.loops": "while_loop",
        "_src.ops.control_flow.scans": "foldl foldr map_fn scan",
        "_src.ops.control_flow.tensor_array": "TensorArray",
        "_src.ops.devices": "device",
        "_src.ops.effects.assertions": "assert_equal assert_greater assert_less assert_rank",
        "_src.ops.effects.callbacks": "numpy_function py_function",
        "_src.ops.effects.clock": "timestamp",
        "_src.ops.effects.printing": "Assert print",
        "_src.ops.linalg.decompositions": "eig eigvals",
        "_src.ops.linalg.einsum": "einsum",
        "_src.ops.linalg.matmul": "matmul tensordot",
        "_src.ops.linalg.norms": "norm",
        "_src.ops.math.arithmetic": """
            abs add add_n cast cos divide equal exp floor greater greater_equal less less_equal
            maximum minimum multiply negative not_equal pow realdiv round scalar_mul sigmoid sign
            sin sqrt square subtract tanh truediv truncatediv truncatemod
        """,
        "_src.ops.math.casts": "bitcast complex saturate_cast",
        "_src.ops.math.clipping": "clip_by_global_norm clip_by_norm clip_by_value",
        "_src.ops.math.logical": "logical_and logical_not logical_or",
        "_src.ops.math.reductions": """
            argmax argmin cumsum reduce_all reduce_any reduce_logsumexp reduce_max reduce_mean
            reduce_min reduce_prod reduce_sum
        """,
        "_src.ops.math.special": "acos acosh asin asinh atan atan2 atanh cosh sinh tan",
        "_src.ops.nn.blocks": "batch_to_space space_to_batch",
        "_src.ops.ragged.tensor": "RaggedTensor RaggedTensorSpec",
        "_src.ops.random.initializers": """
            constant_initializer ones_initializer random_normal_initializer
            random_uniform_initializer zeros_initializer
        """,
        "_src.ops.sparse.tensor": "SparseTensor SparseTensorSpec",
        "_src.state.module": "Module",
        "_src.state.variables": "Variable VariableAggregation VariableSynchronization",
        "_src.transforms.custom": "custom_gradient grad_pass_through",
        "_src.transforms.function.function": "function",
        "_src.transforms.gradients": "gradients hessians",
        "_src.transforms.recompute": "recompute_grad",
        "_src.transforms.tape": "GradientTape UnconnectedGradients",
        "_src.transforms.vectorized": "vectorized_map",
        "_src.util.logs": "get_logger",
    },
    "tapeflow.autodiff": {
        "_src.transforms.accumulator": "ForwardAccumulator",
        "_src.transforms.numerics": "set_zero_factor_rule",
        "_src.transforms.tape": "GradientTape",
    },
    "tapeflow.autograph": {
        "_src.transforms.autograph.reports": "set_verbosity to_code",
    },
    "tapeflow.autograph.experimental": {
        "_src.transforms.autograph.directives": "do_not_convert set_loop_options",
    },
    "tapeflow.bitwise": {
        "_src.ops.math.logical": "bitwise_and bitwise_or bitwise_xor invert left_shift right_shift",
    },
    "tapeflow.compat": {},
    "tapeflow.compat.v1": {
        "_src.graph_mode.defun": "Defun",
        "_src.graph_mode.graph": """
            disable_eager_execution enable_eager_execution enable_v2_behavior get_default_graph
            reset_default_graph
        """,
        "_src.graph_mode.ops": """
            global_variables global_variables_initializer placeholder placeholder_with_default
            trainable_variables
        """,
        "_src.graph_mode.session": "Session",
        "_src.ops.linalg.diagonals": "diag=tensor_diag",
        "_src.ops.random.stateful": "random_normal=normal random_uniform=uniform",
        "_src.ops.random.streams": "set_random_seed=set_seed",
    },
    "tapeflow.compat.v1.logging": {
        "_src.util.logs": "DEBUG ERROR FATAL INFO WARN get_verbosity set_verbosity",
    },
    "tapeflow.compat.v1.nn": {
        "_src.ops.nn.normalization": "fused_batch_norm",
        "compat.v1.nn._rnn": "dynamic_rnn",
    },
    "tapeflow.config": {
        "_src.runtime.devices": """
            get_visible_devices list_logical_devices list_physical_devices set_visible_devices
        """,
        "_src.runtime.settings": "get_soft_device_placement set_soft_device_placement",
        "_src.transforms.function.function": "functions_run_eagerly run_functions_eagerly",
    },
    "tapeflow.config.experimental": {
        "_src.runtime.devices": """
            get_visible_devices list_logical_devices list_physical_devices set_visible_devices
        """,
        "_src.runtime.settings": """
            enable_op_determinism enable_tensor_float_32_execution get_memory_growth
            set_memory_growth tensor_float_32_execution_enabled
        """,
    },
    "tapeflow.config.threading": {
        "_src.runtime.threads": "get_intra_op_parallelism_threads set_intra_op_parallelism_threads",
    },
    "tapeflow.curvature": {
        "curvature.density": "Density",
        "curvature.factors": "Factors",
        "curvature.influences": "influence",
        "curvature.kernel": "ntk ntk_diagonal ntk_trace",
        "curvature.kfac": "EKFAC KFAC",
        "curvature.laplace": "Laplace",
        "curvature.matrices": "EmpiricalFisher GaussNewton Hessian",
        "curvature.operator": "ConvergenceError Estimate",
    },
    "tapeflow.data": {
        "data.dataset": "Dataset DatasetSpec",
        "data.iterators": "Iterator IteratorSpec NumpyIterator",
        "data.nodes": "AUTOTUNE INFINITE_CARDINALITY UNKNOWN_CARDINALITY",
        "data.options": "Options",
        "data.text": "TextLineDataset",
    },
    "tapeflow.data.experimental": {
        "data.dataset": "assert_cardinality cardinality",
        "data.nodes": "AUTOTUNE INFINITE_CARDINALITY UNKNOWN_CARDINALITY",
        "data.options": "AutoShardPolicy",
    },
    "tapeflow.debugging": {
        "_src.ops.effects.assertions": """
            assert_equal assert_greater assert_greater_equal assert_less assert_less_equal
            assert_near assert_negative assert_non_negative assert_non_positive assert_positive
            assert_rank assert_shapes assert_type
        """,
        "_src.ops.effects.printing": "Assert",
        "_src.transforms.numerics": """
            assert_all_finite check_numerics disable_check_numerics enable_check_numerics
        """,
        "func.checks": "check_gradients",
    },
    "tapeflow.distribute": {
        "distribute.collectives": "all_gather all_reduce broadcast",
        "distribute.parallel": "hessian_vector_product jacobian map shard value_and_gradient",
        "distribute.world": "rank size",
    },
    "tapeflow.dtypes": {
        "_src.ir.dtypes": """
            DType as_dtype bfloat16 bool complex64 complex128 float16 float32 float64 int8 int16
            int32 int64 string uint8 uint16 uint32 uint64 half=float16 double=float64
        """,
        "_src.ops.math.arithmetic": "cast",
        "_src.ops.math.casts": "complex saturate_cast",
    },
    "tapeflow.errors": {
        "_src.util.errors": """
            DataLossError FailedPreconditionError InternalError InvalidArgumentError NotFoundError
            OperatorNotAllowedInGraphError OpError OutOfRangeError PermissionDeniedError
            ResourceExhaustedError UnimplementedError UnknownError
        """,
    },
    "tapeflow.experimental": {
        "_src.runtime.asynchronous": "async_clear_error async_scope",
        "data.iterators": "Optional",
    },
    "tapeflow.experimental.dlpack": {
        "_src.runtime.dlpack": "from_dlpack to_dlpack",
    },
    "tapeflow.func": {
        "func.checks": "check_gradients",
        "func.clipping": "clipped_gradient",
        "func.derivatives": "grad hvp jvp value_and_grad vjp",
        "func.implicit.convergence": "ConvergenceError",
        "func.implicit.solvers": "fixed_point linear_solve root",
        "func.jacobians": "hessian jacfwd jacrev",
        "func.jet": "jet",
        "func.laplacian": "laplacian",
        "func.mapping": "vmap",
        "func.parameters": "functional_call ravel",
        "func.patterns": "SparsityPattern",
        "func.sparse": "SparseDerivative sparse_hessian sparse_jacobian",
        "func.statistics": """
            per_example_gradients per_example_norms per_example_variance
        """,
    },
    "tapeflow.image": {
        "_src.ops.image.augmentation": """
            random_brightness random_contrast random_crop random_flip_left_right random_flip_up_down
            random_hue random_saturation stateless_random_brightness stateless_random_contrast
            stateless_random_crop stateless_random_flip_left_right stateless_random_flip_up_down
        """,
        "_src.ops.image.color": """
            adjust_brightness adjust_contrast adjust_hue adjust_saturation convert_image_dtype
            grayscale_to_rgb hsv_to_rgb per_image_standardization rgb_to_grayscale rgb_to_hsv
        """,
        "_src.ops.image.geometry": """
            central_crop crop_to_bounding_box extract_patches flip_left_right flip_up_down
            pad_to_bounding_box resize_with_crop_or_pad rot90 transpose
        """,
        "_src.ops.image.measures": "image_gradients psnr sobel_edges ssim total_variation",
        "_src.ops.image.resizing": "ResizeMethod resize resize_with_pad",
        "_src.ops.io.images": """
            decode_bmp decode_gif decode_image decode_jpeg decode_png encode_jpeg encode_png
        """,
    },
    "tapeflow.export": {
        "_src.backends.onnx.export": "to_onnx",
    },
    "tapeflow.io": {
        "_src.ops.io.files": "read_file write_file",
        "_src.ops.io.images": """
            decode_bmp decode_gif decode_image decode_jpeg decode_png encode_jpeg encode_png
        """,
    },
    "tapeflow.layers": {
        "layers.base": "Layer",
        "layers.basic": "Dense Dropout Embedding Flatten Sequential",
        "layers.normalization": "BatchNormalization LayerNormalization",
        "layers.recurrent": "GRUCell LSTMCell",
        "layers.spatial": "AveragePooling2D Conv2D GlobalAveragePooling2D MaxPooling2D",
    },
    "tapeflow.linalg": {
        "_src.ops.array.creation": "eye",
        "_src.ops.linalg.decompositions": """
            cholesky eig eigh eigh_tridiagonal eigvals eigvalsh expm logm lu qr sqrtm svd
        """,
        "_src.ops.linalg.diagonals": """
            adjoint band_part diag diag_part matrix_transpose set_diag tensor_diag tensor_diag_part
            trace
        """,
        "_src.ops.linalg.einsum": "einsum",
        "_src.ops.linalg.matmul": "cross matmul matvec tensordot",
        "_src.ops.linalg.matrix_function": "matrix_function",
        "_src.ops.linalg.norms": "norm normalize",
        "_src.ops.linalg.solvers": """
            cholesky_solve det inv logdet lstsq lu_solve matrix_rank pinv slogdet solve
            triangular_solve tridiagonal_matmul tridiagonal_solve
        """,
        "_src.ops.math.clipping": "global_norm l2_normalize",
    },
    "tapeflow.math": {
        "_src.ops.array.counting": "bincount confusion_matrix invert_permutation",
        "_src.ops.array.segments": """
            segment_max segment_mean segment_min segment_prod segment_sum unsorted_segment_max
            unsorted_segment_mean unsorted_segment_min unsorted_segment_prod unsorted_segment_sqrt_n
            unsorted_segment_sum
        """,
        "_src.ops.array.sorting": "in_top_k top_k",
        "_src.ops.math.arithmetic": """
            abs accumulate_n add add_n ceil cos divide divide_no_nan equal exp expm1 floor floordiv
            floormod greater greater_equal less less_equal log log1p maximum minimum multiply
            multiply_no_nan negative not_equal polyval pow reciprocal reciprocal_no_nan rint round
            rsqrt scalar_mul sigmoid sign sin sqrt square squared_difference subtract tanh truediv
            xdivy xlog1py xlogy mod=floormod
        """,
        "_src.ops.math.casts": "angle conj imag real",
        "_src.ops.math.clipping": "l2_normalize",
        "_src.ops.math.logical": """
            is_finite is_inf is_nan is_non_decreasing is_strictly_increasing logical_and logical_not
            logical_or logical_xor
        """,
        "_src.ops.math.reductions": """
            argmax argmin count_nonzero cumprod cumsum cumulative_logsumexp reduce_all reduce_any
            reduce_euclidean_norm reduce_logsumexp reduce_max reduce_mean reduce_min reduce_prod
            reduce_std reduce_sum reduce_variance zero_fraction
        """,
        "_src.ops.math.special": """
            acos acosh asin asinh atan atan2 atanh bessel_i0 bessel_i0e bessel_i1 bessel_i1e betainc
            cosh digamma erf erfc erfcinv erfinv igamma igammac lbeta lgamma log_sigmoid ndtri
            nextafter polygamma sinh softplus softsign tan zeta
        """,
        "_src.ops.nn.activations": "log_softmax softmax",
    },
    "tapeflow.models": {
        "layers.weights": "load_weights save_weights",
        "models.resnet": "ResNet50",
    },
    "tapeflow.nest": {
        "_src.util.nest": """
            assert_same_structure is_nested map_structure pack_sequence_as flatten=leaves_by_key
        """,
    },
    "tapeflow.nn": {
        "_src.ops.array.sorting": "in_top_k top_k",
        "_src.ops.math.arithmetic": "sigmoid tanh",
        "_src.ops.math.clipping": "l2_normalize",
        "_src.ops.math.reductions": "zero_fraction",
        "_src.ops.math.special": "softplus softsign",
        "_src.ops.nn.activations": """
            bias_add crelu dropout elu gelu leaky_relu log_softmax relu relu6 selu silu softmax
            swish=silu
        """,
        "_src.ops.nn.blocks": "depth_to_space space_to_depth",
        "_src.ops.nn.convolution": """
            atrous_conv2d conv1d conv1d_transpose conv2d conv2d_transpose conv3d conv3d_transpose
            conv_transpose convolution depthwise_conv2d separable_conv2d
        """,
        "_src.ops.nn.embedding": "embedding_lookup",
        "_src.ops.nn.losses": """
            l2_loss log_poisson_loss sigmoid_cross_entropy_with_logits
            softmax_cross_entropy_with_logits sparse_softmax_cross_entropy_with_logits
            weighted_cross_entropy_with_logits
        """,
        "_src.ops.nn.normalization": """
            batch_normalization local_response_normalization moments
            lrn=local_response_normalization
        """,
        "_src.ops.nn.pooling": """
            avg_pool avg_pool1d avg_pool2d avg_pool3d max_pool max_pool1d max_pool2d max_pool3d pool
        """,
        "_src.ops.signal.ctc": "ctc_loss",
        "_src.ops.ragged.bags": "embedding_lookup_sparse safe_embedding_lookup_sparse",
    },
    "tapeflow.nn.experimental": {
        "_src.ops.nn.activations": "general_dropout stateless_dropout",
    },
    "tapeflow.parallel_for": {
        "_src.transforms.parallel_for": "batch_jacobian for_loop jacobian pfor",
    },
    "tapeflow.privacy": {
        "func.noise": "SecureNoise",
        "privacy.accounting": "Accountant epsilon noise_multiplier",
        "privacy.sampling": "PoissonSampler",
        "privacy.training": "make_private",
    },
    "tapeflow.profiler": {
        "_src.backends.cpu.profile": "Profile",
    },
    "tapeflow.ragged": {
        "_src.ops.ragged.functions": "boolean_mask constant map_flat_values range stack",
        "_src.ops.ragged.partitions": "row_splits_to_segment_ids segment_ids_to_row_splits",
    },
    "tapeflow.random": {
        "_src.ops.random.stateful": """
            categorical gamma normal poisson shuffle truncated_normal uniform
        """,
        "_src.ops.random.stateless": """
            fold_in split stateless_binomial stateless_categorical stateless_gamma stateless_normal
            stateless_poisson stateless_truncated_normal stateless_uniform
        """,
        "_src.ops.random.streams": "set_seed",
        "_src.state.generator": "Generator get_global_generator set_global_generator",
    },
    "tapeflow.signal": {
        "_src.ops.math.fourier": """
            fft fft2d fft3d fftshift ifft ifft2d ifft3d ifftshift irfft irfft2d irfft3d rfft rfft2d
            rfft3d
        """,
        "_src.ops.signal.frames": "frame overlap_and_add",
        "_src.ops.signal.spectra": "inverse_stft inverse_stft_window_fn stft",
        "_src.ops.signal.tapers": "hamming_window hann_window kaiser_window",
    },
    "tapeflow.sparse": {
        "_src.ops.sparse.arithmetic": """
            add map_values maximum minimum reduce_max reduce_sum softmax
        """,
        "_src.ops.sparse.conversion": "eye from_dense from_scipy to_dense to_scipy",
        "_src.ops.sparse.products": "segment_mean segment_sqrt_n segment_sum sparse_dense_matmul",
        "_src.ops.sparse.rearrange": """
            concat expand_dims fill_empty_rows reorder reset_shape reshape retain slice split
            transpose
        """,
        "_src.ops.sparse.tensor": "SparseTensor",
    },
    "tapeflow.test": {
        "test.benchmark": "Benchmark main",
        "test.case": "TestCase",
        "test.checks": "compute_gradient gpu_device_name is_gpu_available",
    },
    "tapeflow.test.experimental": {
        "_src.runtime.asynchronous": "sync_devices",
    },
    "tapeflow.train": {
        "_src.state.checkpoint.checkpoint": "Checkpoint",
        "_src.state.checkpoint.manager": "CheckpointManager",
        "_src.state.checkpoint.reader": "list_variables load_checkpoint load_variable",
        "_src.state.checkpoint.records": "get_checkpoint_state latest_checkpoint",
    },
    "tapeflow.version": {
        "_src.exports.table": "VERSION",
    },
    "tapeflow.xla": {},
    "tapeflow.xla.experimental": {
        "_src.graph_mode.scopes": "jit_scope",
    },
}

# These namespaces are ordinary modules, which define their names and list them in `__all__`.
PLAIN_MODULES = (
    "tapeflow.compat.v1.layers",
    "tapeflow.compat.v1.losses",
    "tapeflow.compat.v1.nn.rnn_cell",
    "tapeflow.optimizers",
)

# These stand for modules of Keras, the ones that TensorFlow hands on. Keras may not be installed,
# so they are left out of `dir`, and tools that walk a module do not import it.
KERAS_MODULES = {
    "tapeflow.initializers": "keras.initializers",
    "tapeflow.keras": "keras_tapeflow.namespace",
    "tapeflow.losses": "keras._tf_keras.keras.losses",
    "tapeflow.metrics": "keras._tf_keras.keras.metrics",
}

# What pickles hold besides the names above. These get a lasting path in a public namespace, so that
# a pickle never depends on where a file is, but are left out of `__all__`, `dir` and the reference.
PICKLED: Table = {
    "tapeflow": {
        "_src.ir.arrays": "tensor_from_numpy=from_numpy",
        "_src.ir.graph": "CompileOptions=Options",
        "_src.ops.array.slicing": "getitem",
        "_src.ops.array.sorting": "TopKV2 Unique UniqueWithCounts",
        "_src.ops.control_flow.stores": """
            TensorArrayItems=Listed TensorArrayTable=PickledTable TensorArrayRagged=PickledRagged
        """,
        "_src.ops.ragged.tensor": "ragged_from_components=restored",
        "_src.runtime.tensor": "Reference",
        "_src.state.variables": "blank_variable=_blank",
        "_src.transforms.custom": "CustomGradient=_CustomGradient",
        "_src.transforms.function.function": "Function",
        "_src.transforms.function.tracer": "FunctionSettings=Settings",
    },
    "tapeflow.compat.v1": {
        "_src.graph_mode.definitions": "AttrValue FunctionDef GraphDef Library NodeDef Signature",
        "_src.ir.shapes": "Dimension",
    },
    "tapeflow.config": {"_src.runtime.devices": "LogicalDevice PhysicalDevice"},
    "tapeflow.errors": {
        "_src.batching.vectorize": "VectorizationError",
        "_src.dispatch.convert": "ConversionError",
        "_src.ir.symbolic": "NoDataError=_NoDataError",
        "_src.ops.control_flow.carries": "StructureError",
        "_src.ops.control_flow.stores": "PositionError",
        "_src.util.errors": "DTypeError ShapeError UnknownSizeError",
    },
    "tapeflow.linalg": {
        "_src.ops.linalg.decompositions": "Lu Qr",
        "_src.ops.linalg.solvers": "LogMatrixDeterminant",
    },
    "tapeflow.models": {"models.resnet": "ResNetBottleneck=_Bottleneck ResNetUnit=_Unit"},
    "tapeflow.profiler": {
        "_src.backends.cpu.profile": "Kernel Row",
        "_src.templates.log": "Compilation",
    },
    "tapeflow.random": {"_src.state.generator": "GeneratorState=_State"},
    "tapeflow.train": {
        "_src.state.checkpoint.by_name": "NameRestoration",
        "_src.state.checkpoint.checkpoint": "Status",
        "_src.state.checkpoint.restoration": "Restoration",
        "_src.state.checkpoint.tensorflow.bundle": "CutOffError",
    },
}
