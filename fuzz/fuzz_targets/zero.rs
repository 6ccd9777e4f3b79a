#![no_main]

const OPTIMIZERS: [&str; 2] = [
    "zero_pp_rank_0_mp_rank_00_optim_states.pt",
    "zero_pp_rank_1_mp_rank_00_optim_states.pt",
];
const STAGE_2_MODELS: &[&str] = &["mp_rank_00_model_states.pt"];
const STAGE_3_MODELS: &[&str] = &[
    "zero_pp_rank_0_mp_rank_00_model_states.pt",
    "zero_pp_rank_1_mp_rank_00_model_states.pt",
];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    for models in [STAGE_2_MODELS, STAGE_3_MODELS] {
        tensorkeep_fuzz::open_folder(data, &[&OPTIMIZERS, models].concat());
    }
});
