//! LSTM and GRU. Sequences are batch first, as under PyTorch's `batch_first=True`.

use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use fulmen_sys::device::upload;
use tch::{Device, Kind, TchError, Tensor};

use crate::derive::{Field, Leaf};
use crate::failure::OrPanic;
use crate::{Member, Mode, Module, Param, forward, init};

/// The options of an [`LSTM`] or a [`GRU`].
#[derive(Clone, Copy, Debug)]
pub struct RecurrentOptions {
    num_layers: i64,
    bias: bool,
    dropout: f64,
    bidirectional: bool,
}

impl Default for RecurrentOptions {
    fn default() -> Self {
        Self { num_layers: 1, bias: true, dropout: 0.0, bidirectional: false }
    }
}

impl RecurrentOptions {
    /// One layer with biases, in one direction.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the number of stacked layers.
    pub fn num_layers(self, num_layers: i64) -> Self {
        Self { num_layers, ..self }
    }

    /// Sets whether the layers have biases.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// Sets the dropout probability for the output of each layer except the last, in training.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// Also processes each sequence in reverse, which doubles the output's feature dimension.
    pub fn bidirectional(self, bidirectional: bool) -> Self {
        Self { bidirectional, ..self }
    }
}

#[derive(Clone, Copy, Debug)]
enum Cell {
    Lstm,
    Gru,
}

impl Cell {
    fn gate_count(self) -> i64 {
        match self {
            Self::Lstm => 4,
            Self::Gru => 3,
        }
    }

    /// The value of `cudnnRNNMode_t`.
    fn cudnn_mode(self) -> i64 {
        match self {
            Self::Lstm => 2,
            Self::Gru => 3,
        }
    }
}

/// The parameters of all layers, with the names and order that libtorch and PyTorch use.
#[derive(Debug)]
struct Stack {
    cell: Cell,
    params: Vec<(String, Param)>,
    hidden_size: i64,
    options: RecurrentOptions,
    /// The parameters' data pointers after they were last flattened for cuDNN.
    flat_addresses: Mutex<Vec<usize>>,
}

impl Field<Leaf> for Stack {
    fn walk<'a>(&'a self, _: &str, f: &mut dyn FnMut(&str, Member<'a>)) {
        self.params.iter().for_each(|(name, param)| f(name, Member::Parameter(param)));
    }
}

/// The output, and the final states: hidden and cell for an LSTM, hidden only for a GRU.
type Outputs<const N: usize> = Result<(Tensor, [Tensor; N])>;

impl Stack {
    fn new(cell: Cell, input_size: i64, hidden_size: i64, options: RecurrentOptions) -> Self {
        let RecurrentOptions { num_layers, bias, dropout, bidirectional } = options;
        assert!(
            hidden_size > 0 && num_layers > 0 && (0.0..=1.0).contains(&dropout),
            "a recurrent layer needs `hidden_size` and `num_layers` of at least 1 and `dropout` \
             between 0 and 1, got {hidden_size}, {num_layers} and {dropout}"
        );
        let directions = &["", "_reverse"][..1 + usize::from(bidirectional)];
        let (rows, mut params) = (cell.gate_count() * hidden_size, Vec::new());
        for layer in 0..num_layers {
            let width = if layer == 0 { input_size } else { hidden_size * directions.len() as i64 };
            let shapes: [(_, &[i64]); 4] = [
                ("weight_ih", &[rows, width]),
                ("weight_hh", &[rows, hidden_size]),
                ("bias_ih", &[rows]),
                ("bias_hh", &[rows]),
            ];
            for direction in directions {
                for (name, shape) in &shapes[..if bias { 4 } else { 2 }] {
                    let param = init::uniform(shape, 1.0 / (hidden_size as f64).sqrt());
                    params.push((format!("{name}_l{layer}{direction}"), param));
                }
            }
        }
        Self { cell, params, hidden_size, options, flat_addresses: Mutex::default() }
    }

    fn weights(&self) -> Vec<&Tensor> {
        self.params.iter().map(|(_, param)| &**param).collect()
    }

    fn direction_count(&self) -> i64 {
        1 + i64::from(self.options.bidirectional)
    }

    /// The number of layers that one libtorch call runs. cuDNN's dropout has its own RNG state, which
    /// every reseed rebuilds with a device sync, so on a GPU dropout is applied between calls.
    fn layers_per_call(&self, device: Device) -> i64 {
        if device.is_cuda() && self.options.dropout > 0.0 { 1 } else { self.options.num_layers }
    }

    /// As PyTorch's `flatten_parameters`: moves each call's weights into one buffer in cuDNN's
    /// layout, unless they are already there. Otherwise cuDNN copies them on every call, and warns.
    fn flatten_weights(&self, layers_per_call: i64) -> Result<()> {
        let weights = self.weights();
        let get_addresses = || Vec::from_iter(weights.iter().map(|w| w.data_ptr() as usize));
        let mut flat_addresses = self.flat_addresses.lock().unwrap_or_else(PoisonError::into_inner);
        if *flat_addresses == get_addresses() || !weights[0].f_cudnn_is_acceptable()? {
            return Ok(());
        }
        let _no_grad = tch::no_grad_guard();
        let weights_per_direction = if self.options.bias { 4 } else { 2 };
        let weights_per_call = weights_per_direction * self.direction_count() * layers_per_call;
        for call_weights in weights.chunks(weights_per_call as usize) {
            let _buffer = Tensor::f_internal_cudnn_rnn_flatten_weight(
                call_weights,
                weights_per_direction,
                call_weights[0].size()[1],
                self.cell.cudnn_mode(),
                self.hidden_size,
                0,
                layers_per_call,
                false,
                self.options.bidirectional,
            )?;
        }
        *flat_addresses = get_addresses();
        Ok(())
    }

    /// One libtorch call over `layers` layers. `x` is time first, or packed if `batch_sizes` is set.
    fn call_kernel(
        &self,
        x: &Tensor,
        batch_sizes: Option<&Tensor>,
        states: &[Tensor],
        weights: &[&Tensor],
        layers: i64,
        train: bool,
    ) -> Result<(Tensor, Vec<Tensor>), TchError> {
        let RecurrentOptions { bias, dropout, bidirectional, .. } = self.options;
        let (p, states) = (if layers > 1 { dropout } else { 0.0 }, Vec::from_iter(states));
        match self.cell {
            Cell::Lstm => match batch_sizes {
                Some(sizes) => Tensor::f_lstm_data(
                    x,
                    sizes,
                    &states,
                    weights,
                    bias,
                    layers,
                    p,
                    train,
                    bidirectional,
                ),
                None => x.f_lstm(&states, weights, bias, layers, p, train, bidirectional, false),
            }
            .map(|(y, h, c)| (y, vec![h, c])),
            Cell::Gru => match batch_sizes {
                Some(sizes) => Tensor::f_gru_data(
                    x,
                    sizes,
                    states[0],
                    weights,
                    bias,
                    layers,
                    p,
                    train,
                    bidirectional,
                ),
                None => x.f_gru(states[0], weights, bias, layers, p, train, bidirectional, false),
            }
            .map(|(y, h)| (y, vec![h])),
        }
    }

    /// Runs all layers, `layers_per_call` at a time, with dropout between the calls.
    fn run_layers<const N: usize>(
        &self,
        mut x: Tensor,
        batch_sizes: Option<&Tensor>,
        states: [&Tensor; N],
        layers_per_call: i64,
        train: bool,
    ) -> Outputs<N> {
        let (weights, call_count) = (self.weights(), self.options.num_layers / layers_per_call);
        let states_per_call = layers_per_call * self.direction_count();
        let mut final_states = [(); N].map(|()| Vec::new());
        for (call, weights) in (0..).zip(weights.chunks(weights.len() / call_count as usize)) {
            if call > 0 {
                x = x.f_dropout(self.options.dropout, train)?;
            }
            let initial =
                states.map(|state| state.narrow(0, call * states_per_call, states_per_call));
            let (y, last) =
                self.call_kernel(&x, batch_sizes, &initial, weights, layers_per_call, train)?;
            final_states.iter_mut().zip(last).for_each(|(all, state)| all.push(state));
            x = y;
        }
        Ok((x, final_states.map(|states| Tensor::cat(&states, 0))))
    }

    /// Validates the shapes, which libtorch's kernels do not check, and packs `x` if it has `lengths`.
    fn forward<const N: usize>(
        &self,
        x: &Tensor,
        states: Option<[&Tensor; N]>,
        lengths: Option<&Tensor>,
        train: bool,
    ) -> Outputs<N> {
        let (size, input_size) = (x.size(), self.params[0].1.size()[1]);
        assert!(
            size.len() == 3 && size[1] > 0 && size[2] == input_size,
            "a recurrent layer expects shape [batch, time, {input_size}], got {size:?}"
        );
        let shape = [self.options.num_layers * self.direction_count(), size[0], self.hidden_size];
        let zeros = Tensor::f_zeros(shape, (x.f_kind()?, x.device()))?;
        let states = states.unwrap_or([&zeros; N]);
        for state in states {
            assert!(
                state.size() == shape,
                "the shape of `state` must be {shape:?}, got {:?}",
                state.size()
            );
        }
        let layers_per_call = self.layers_per_call(x.device());
        if x.device().is_cuda() {
            self.flatten_weights(layers_per_call)?;
        }
        let Some(lengths) = lengths else {
            let (y, states) =
                self.run_layers(x.f_transpose(0, 1)?, None, states, layers_per_call, train)?;
            return Ok((y.f_transpose(0, 1)?, states));
        };

        let lengths = lengths.f_to_device(Device::Cpu)?.f_to_kind(Kind::Int64)?;
        assert!(
            lengths.size() == size[..1] && lengths.f_clamp(1, size[1])?.f_equal(&lengths)?,
            "`lengths` must contain {} integers from 1 to {}",
            size[0],
            size[1]
        );
        let (lengths, order) = lengths.f_sort_stable(true, 0, true)?;
        let inverse_order = upload(&order.f_argsort(0, false)?, x.device())?;
        let order = upload(&order, x.device())?;
        let (packed, batch_sizes) =
            x.f_index_select(0, &order)?.f_internal_pack_padded_sequence(&lengths, true)?;
        let states = states.map(|state| state.index_select(1, &order));
        let (packed, states) =
            self.run_layers(packed, Some(&batch_sizes), states.each_ref(), layers_per_call, train)?;
        let (y, _) =
            Tensor::f_internal_pad_packed_sequence(&packed, &batch_sizes, true, 0, size[1])?;
        let states = states.map(|state| state.index_select(1, &inverse_order));
        Ok((y.f_index_select(0, &inverse_order)?, states))
    }
}

macro_rules! recurrent {
    ($(#[$doc:meta])* $name:ident, $cell:expr) => {
        $(#[$doc])*
        #[derive(Debug, Module)]
        #[module(tag = "recurrent")]
        pub struct $name {
            stack: Stack,
            mode: Mode,
        }

        impl $name {
            /// One layer, in one direction.
            pub fn new(input_size: i64, hidden_size: i64) -> Self {
                Self::with_options(input_size, hidden_size, RecurrentOptions::new())
            }

            /// A layer with the given `options`.
            pub fn with_options(input_size: i64, hidden_size: i64, options: RecurrentOptions) -> Self {
                Self { stack: Stack::new($cell, input_size, hidden_size, options), mode: Mode::new() }
            }
        }
    };
}

recurrent! {
    /// Long short-term memory.
    ///
    /// ```
    /// use fulmen_nn::{LSTM, RecurrentOptions};
    ///
    /// let lstm = LSTM::with_options(3, 8, RecurrentOptions::new().num_layers(2));
    /// let x = tch::Tensor::ones([4, 10, 3], tch::kind::FLOAT_CPU);
    /// let (y, state) = lstm.forward(&x, None, None);
    /// assert_eq!((y.size(), state.0.size()), (vec![4, 10, 8], vec![2, 4, 8]));
    /// let (continued, _) = lstm.forward(&x, Some(&state), None);
    /// ```
    LSTM, Cell::Lstm
}

recurrent! {
    /// A gated recurrent unit.
    GRU, Cell::Gru
}

#[forward]
impl LSTM {
    /// Maps `[batch, time, input]` to `[batch, time, directions × hidden]`. Also returns the final
    /// hidden and cell states, each `[layers × directions, batch, hidden]`. `state` defaults to zeros.
    ///
    /// With `lengths`, the padding after each sequence is ignored, and its output is zero. The
    /// lengths are read on the host, so a tensor on a GPU costs a device sync and one on the CPU none.
    pub fn forward(
        &self,
        x: &Tensor,
        state: Option<&(Tensor, Tensor)>,
        lengths: Option<&Tensor>,
    ) -> (Tensor, (Tensor, Tensor)) {
        let state = state.map(|(h, c)| [h, c]);
        let (y, state) = self.stack.forward(x, state, lengths, self.mode.is_training()).or_panic();
        (y, state.into())
    }
}

#[forward]
impl GRU {
    /// As [`LSTM::forward`], with only the hidden state.
    pub fn forward(
        &self,
        x: &Tensor,
        state: Option<&Tensor>,
        lengths: Option<&Tensor>,
    ) -> (Tensor, Tensor) {
        let state = state.map(|h| [h]);
        let (y, [h]) = self.stack.forward(x, state, lengths, self.mode.is_training()).or_panic();
        (y, h)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tch::kind::FLOAT_CPU;

    /// Compares the per-layer calls that a GPU uses with libtorch's multi-layer call, on the CPU.
    fn assert_per_layer_calls_match<const N: usize>(cell: Cell, options: RecurrentOptions) {
        let stack = Stack::new(cell, 3, 5, options.num_layers(3).dropout(0.4));
        let states =
            [(); N].map(|()| Tensor::randn([3 * stack.direction_count(), 2, 5], FLOAT_CPU));
        let batch_sizes = Tensor::from_slice(&[2i64, 2, 1]);
        for (shape, batch_sizes) in [(&[4, 2, 3][..], None), (&[5, 3][..], Some(&batch_sizes))] {
            let x = Tensor::randn(shape, FLOAT_CPU);
            let run = |layers_per_call, train| {
                let _generator = fulmen_sys::rng::fork(7);
                let (y, states) = stack
                    .run_layers(x.copy(), batch_sizes, states.each_ref(), layers_per_call, train)
                    .unwrap();
                Tensor::cat(&[y.flatten(0, -1), Tensor::stack(&states, 0).flatten(0, -1)], 0)
            };
            for train in [true, false] {
                assert!(run(1, train).allclose(&run(3, train), 1e-5, 1e-6, false));
            }
            assert!(!run(1, true).allclose(&run(1, false), 1e-5, 1e-6, false));
        }
    }

    #[test]
    fn per_layer_calls_match_the_multi_layer_call() {
        let default = RecurrentOptions::new();
        for options in [default, default.bidirectional(true), default.bias(false)] {
            assert_per_layer_calls_match::<2>(Cell::Lstm, options);
            assert_per_layer_calls_match::<1>(Cell::Gru, options);
        }
    }
}
